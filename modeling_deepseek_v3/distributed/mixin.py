from ..placement.mixin import PlacementMixin


class DistributedMixin(PlacementMixin):
    pass

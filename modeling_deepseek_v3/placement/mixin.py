from ..checkpoint.mixin import CheckpointMixin


class PlacementMixin(CheckpointMixin):
    pass

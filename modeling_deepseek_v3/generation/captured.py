from transformers import GenerationMixin


class CapturedDecodeMixin(GenerationMixin):
    pass

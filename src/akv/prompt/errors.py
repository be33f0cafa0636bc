class PromptError(ValueError):
    """A tokenizer that cannot be loaded or a history that cannot be rendered. The message is one line."""

    def __init__(self, message: str, field: str | None = None):
        super().__init__(" ".join(message.split()))
        self.field = field  # the part of the request at fault, such as "messages[2].content"

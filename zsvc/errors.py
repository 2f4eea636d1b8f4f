"""The errors whose messages are written for users."""


class ZsvcError(Exception):
    """A problem that the user can correct. The message names the cause and the remedy; the CLI prints it alone."""


class ItemError(ZsvcError):
    """One item cannot be captioned. It becomes a row in `errors/` and the job continues."""

    def __init__(self, stage: str, message: str) -> None:
        super().__init__(stage, message)
        self.stage = stage
        self.message = message

    def __str__(self) -> str:
        return self.message

"""Tell people about a worker's troubles without repeating them."""

from collections.abc import Callable


class Troubles:
    """Says when something stops working, and when it works again, but not on every try."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._say = say
        self._topics: set[str] = set()

    def __contains__(self, topic: str) -> bool:
        return topic in self._topics

    def report(self, topic: str, message: str) -> None:
        """Say that something does not work, unless that is known."""
        if topic not in self._topics:
            self._topics.add(topic)
            self._say(message)

    def clear(self, topic: str) -> None:
        """Say that something works again, if it had been reported."""
        if topic in self._topics:
            self._topics.remove(topic)
            self._say(f"{topic} works again.")

    def tell_once(self, message: str) -> None:
        """Say something that will not change, unless it has been said."""
        self.report(message, message)

"""The states of an HTTP connection, and the events that change them."""

from enum import Enum, auto


class State(Enum):
    OPEN = auto()
    DRAINING = auto()
    """The server wants it closed, after the answers that it owes."""
    REFUSING = auto()
    """A request could not be read. Input is discarded, and the refusal is the last answer."""
    LINGERING = auto()
    """The refusal is sent. Closing on a client that still sends would reset it before it reads."""
    HALF_CLOSED = auto()
    """The client sends no more, but may still be reading its answers."""
    CLOSED = auto()


class Event(Enum):
    DRAIN = auto()
    BAD_REQUEST = auto()
    END_OF_INPUT = auto()
    LAST_ANSWER = auto()


TRANSITIONS = {
    (State.OPEN, Event.DRAIN): State.DRAINING,
    (State.OPEN, Event.BAD_REQUEST): State.REFUSING,
    (State.OPEN, Event.END_OF_INPUT): State.HALF_CLOSED,
    (State.OPEN, Event.LAST_ANSWER): State.CLOSED,
    (State.DRAINING, Event.BAD_REQUEST): State.REFUSING,
    (State.DRAINING, Event.END_OF_INPUT): State.HALF_CLOSED,
    (State.DRAINING, Event.LAST_ANSWER): State.CLOSED,
    (State.REFUSING, Event.END_OF_INPUT): State.HALF_CLOSED,
    (State.REFUSING, Event.LAST_ANSWER): State.LINGERING,
    (State.LINGERING, Event.END_OF_INPUT): State.CLOSED,
    (State.HALF_CLOSED, Event.LAST_ANSWER): State.CLOSED,
}
"""An event that is not listed for a state leaves that state as it is."""

"""The numbers of the scalar inputs that every stage has beside its own."""

RUN_NUMBER = -1
"""Counts a partition's runs from 1, for random numbers."""

LOOP_ROOM = -2
"""For how many iterations a loop gets memory, if only its data can end it."""

RANDOM_KEY = -3
"""Is drawn for each session, so that stored code without a seed does not repeat its numbers."""

LABELS = {
    RUN_NUMBER: "the run's number",
    LOOP_ROOM: "the room for iterations",
    RANDOM_KEY: "the session's random key",
}

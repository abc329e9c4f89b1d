"""The payload of a test's last report. xdist serializes only built-in types, so it is a JSON string."""

import msgspec
from msgspec import Struct

from ..runner.case import Outcome
from ..system.machine import SystemInfo


class Message(Struct, frozen=True):
    outcomes: list[Outcome]
    machine: SystemInfo


def encode_message(message: Message) -> str:
    return msgspec.json.encode(message).decode()


def decode_message(text: str) -> Message:
    return msgspec.json.decode(text, type=Message)

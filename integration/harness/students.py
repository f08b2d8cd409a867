"""A demo with a class on the loopback, and its students."""

import json
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.client import HTTPException
from typing import Any

from confluent_kafka import Producer

from .classroom import Demo, Endpoint

CLASS_ADDRESS = "127.0.0.2"
"""Stands for the machine's address in the students' network."""


class ClassDemo(Demo):
    def start(self, *arguments: object) -> None:
        super().start("--class", "--class-address", CLASS_ADDRESS, "--port", 0, *arguments)
        self.join_link, self.class_url, self.code = self.wait_for_log(
            r"^join=((http://[^/]+)/#join\?code=(\w+))$"
        ).groups()

    def visitor(self) -> Endpoint:
        """Somebody in the students' network who has not joined."""
        visitor = Endpoint()
        visitor.url = self.class_url
        return visitor

    def beats(self) -> list[Any]:
        lesson = self.pushed("lesson")
        return list(lesson["beats"]) if lesson else []


class Student(Endpoint):
    def __init__(self, demo: ClassDemo, name: str) -> None:
        self.url = demo.class_url
        joined = self.request("/api/session", {"code": demo.code, "name": name})
        assert joined.status == 200, joined.read()
        self.headers = {"Cookie": joined.headers["Set-Cookie"].split(";")[0]}
        self.seen: dict[str, Any] = {}
        """The latest of each part that `follow` has been asked for."""

    def follow(self, *parts: str, on_news: Callable[[], None] = lambda: None) -> threading.Thread:
        """Reads the stream in a thread, until it ends."""

        def read() -> None:
            wanted = {f"event: {part}\n".encode(): part for part in parts}
            with suppress(HTTPException, ConnectionError), stream:
                for line in stream:
                    if part := wanted.get(line):
                        self.seen[part] = json.loads(stream.readline().removeprefix(b"data:"))
                        on_news()

        stream = self.request("/api/stream")
        assert stream.status == 200, stream.read()
        thread = threading.Thread(target=read, daemon=True)
        thread.start()
        return thread

    def get_topic(self, partitions: int = 1) -> str:
        """Asks for a topic, and gives its name."""
        self.post("class/topic", partitions=partitions)
        self.account = self.get("class")["account"]
        return str(max(self.account["topics"]))

    def settings(self, **more: object) -> dict[str, Any]:
        """For librdkafka. An underscore in a further name stands for a dot."""
        return {
            "bootstrap.servers": self.account["bootstrap"],
            "security.protocol": "SASL_PLAINTEXT",
            "sasl.mechanism": "PLAIN",
            "sasl.username": self.account["user"],
            "sasl.password": self.account["password"],
            "log_level": 0,
            **{name.replace("_", "."): value for name, value in more.items()},
        }


class Writers:
    """A producer for each student, all of which write to their own topics until they are closed."""

    def __init__(self, students: list[Student], partitions: int = 1) -> None:
        self.outcomes: dict[str, list[object]] = {it.get_topic(partitions): [] for it in students}
        """For each topic, the error of each record, which is `None` if it was acknowledged."""
        self._producers = [Producer(it.settings(acks="all")) for it in students]
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._write, daemon=True)
        self._thread.start()

    def _each(self) -> Iterator[tuple[str, Producer]]:
        return zip(self.outcomes, self._producers, strict=True)

    def _note(self, error: object, record: Any) -> None:
        self.outcomes[record.topic()].append(error)

    def _write(self) -> None:
        while not self._closing.wait(1):
            for topic, producer in self._each():
                producer.produce(topic, b"homework", on_delivery=self._note)
                producer.poll(0)

    def close(self, timeout: float) -> None:
        self._closing.set()
        self._thread.join()
        unanswered = sum(producer.flush(timeout) for producer in self._producers)
        self._producers.clear()
        assert unanswered == 0

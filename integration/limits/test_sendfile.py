"""Records reach a consumer also where `sendfile` is not offered."""

import os
import sys

from harness import batch

# Makes sendfile and splice fail with EINVAL, by a seccomp filter, and then runs its arguments.
WITHOUT_SENDFILE = """
import ctypes, errno, os, platform, struct, sys
sendfile, splice = {"x86_64": (40, 275), "aarch64": (71, 76)}[platform.machine()]
LOAD_NUMBER, JUMP_IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
steps = [(LOAD_NUMBER, 0, 0, 0), (JUMP_IF_EQUAL, 1, 0, splice), (JUMP_IF_EQUAL, 0, 1, sendfile),
         (RETURN, 0, 0, FAIL | errno.EINVAL), (RETURN, 0, 0, ALLOW)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl, NO_NEW_PRIVS, SET_SECCOMP, FILTER = ctypes.CDLL(None).prctl, 38, 22, 2
assert prctl(NO_NEW_PRIVS, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""


def test_records_are_copied_to_the_socket_when_sendfile_fails_with_einval(new_cluster):
    cluster = new_cluster(size=1, start=False)
    cluster[1].launch(wrapper=[sys.executable, "-c", WITHOUT_SENDFILE])
    cluster[1].wait_until_serving()
    topic = cluster.create_topic()
    with cluster[1].wire() as wire:
        for _ in range(3):
            wire.produce(topic, batch([os.urandom(300_000)]))
        assert wire.fetch(topic).records == cluster[1].stored_bytes(topic)


def test_records_are_read_from_disk_when_sendfile_fails_with_einval(new_cluster):
    cluster = new_cluster(size=1)
    topic, values = cluster.create_topic(), [b"small", os.urandom(900_000), os.urandom(900_000)]
    for value in values:
        cluster.write(topic, [value])
    cluster[1].stop()
    cluster[1].launch(wrapper=[sys.executable, "-c", WITHOUT_SENDFILE])
    cluster[1].wait_until_serving()
    assert cluster.values(topic) == values

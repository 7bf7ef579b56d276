"""The files that carry messages between pytest and the ranks."""

import os

from multirank.launch import channel, protocol


def test_a_writer_killed_in_the_middle_of_a_message_loses_only_that_one(tmp_path):
    path = tmp_path / "news"
    first, cut, last = (
        protocol.Envelope(call, protocol.Exited(-9, 0.0, False)) for call in range(3)
    )
    reader = channel.Reader(path, protocol.Envelope)
    channel.append(path, first)
    channel.append(path, cut)
    os.truncate(path, path.stat().st_size - 20)
    assert reader.read() == [first]
    channel.append(path, last)
    assert reader.read() == [last]

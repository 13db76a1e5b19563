import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamloc import InputError
from streamloc.wire.send_buffer import MIN_SLOT_COUNT, SendBuffer


def make_frame(number):
    return np.full((2, 3), number, np.uint16)


def list_frame_numbers(send_buffer, number=0):
    numbers = []
    while block := send_buffer.get_block_from(number):
        assert len(block.timestamps) == len(block.pixels)
        numbers += range(block.first_frame, block.stop_frame)
        assert block.pixels[:, 0, 0].tolist() == numbers[-len(block.timestamps) :]
        number = block.stop_frame
    return numbers


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(2, 60), st.lists(st.sampled_from(["put", "put", "put", "skip", "store"]), max_size=120))
def test_every_accepted_frame_can_be_replayed_until_stored(capacity, steps):
    send_buffer = SendBuffer(make_frame(0), capacity * make_frame(0).nbytes)
    unstored, stored = [], 0
    for number, step in enumerate(steps):
        if step == "put":
            if send_buffer.put(number, make_frame(number)):
                unstored.append(number)
            else:
                assert unstored
        elif step == "store" and unstored:
            stored = unstored.pop(0) + 1
            send_buffer.release(stored)
        send_buffer.preallocate_slot()
        assert list_frame_numbers(send_buffer, stored) == unstored
        assert len(list_frame_numbers(send_buffer)) <= max(capacity, MIN_SLOT_COUNT)


@pytest.mark.parametrize("capacity", [2, 17, 40, 1000])
def test_buffer_accepts_more_than_the_first_block_even_if_no_frames_are_consecutive(capacity):
    send_buffer = SendBuffer(make_frame(0), capacity * make_frame(0).nbytes)
    assert all(send_buffer.put(2 * index, make_frame(2 * index)) for index in range(17))


def test_preallocated_slots_count_against_the_limit():
    large_frame = np.zeros((1024, 1024), np.uint16)
    send_buffer = SendBuffer(large_frame, 20 * large_frame.nbytes)
    for _ in range(30):
        send_buffer.preallocate_slot()
    assert sum(send_buffer.put(number, large_frame) for number in range(30)) == 20


def test_limit_below_two_frames_is_rejected():
    with pytest.raises(InputError, match="buffer_bytes"):
        SendBuffer(make_frame(0), 23)

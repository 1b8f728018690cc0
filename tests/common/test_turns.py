"""Many streams with news must leave the event loop its turns."""

import asyncio

from twostroke.common.api.turns import STREAMS_A_TURN, Turns


def test_streams_wake_a_few_each_turn_and_more_news_does_not_move_them_back():
    async def woken_after_each_turn():
        turns, streams = Turns(), [asyncio.Event() for _ in range(2 * STREAMS_A_TURN + 1)]
        for stream in (*streams, streams[0]):
            turns.wake(stream)
        woken = []
        for _ in range(4):
            await asyncio.sleep(0)
            woken.append([index for index, stream in enumerate(streams) if stream.is_set()])
            for stream in streams:
                stream.clear()
        return woken

    size = STREAMS_A_TURN
    assert asyncio.run(woken_after_each_turn()) == [[*range(size)], [*range(size, 2 * size)], [2 * size], []]

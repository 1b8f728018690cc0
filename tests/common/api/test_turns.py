"""Many streams with news must leave the event loop its turns."""

import asyncio

from twostroke.common.api.http.sse import STREAMS_A_TURN, Turns


def test_streams_write_a_few_each_turn_and_more_news_does_not_move_them_back():
    served = []

    class Stream(int):
        def take_turn(self):
            served[-1].append(self)

    async def run():
        turns = Turns()
        for index in (*range(2 * STREAMS_A_TURN + 1), 0):
            turns.line_up(Stream(index))
        for _ in range(4):
            served.append([])
            await asyncio.sleep(0)

    asyncio.run(run())
    size = STREAMS_A_TURN
    assert served == [[*range(size)], [*range(size, 2 * size)], [2 * size], []]

"""Many streams with new tokens must not make one iteration of the event loop long."""

import asyncio

from twostroke.common.api.http.response import STREAMS_PER_ITERATION, StreamScheduler


def test_a_few_streams_write_in_each_iteration_and_a_queued_stream_keeps_its_place():
    served = []

    class Stream(int):
        def write_pending(self):
            served[-1].append(self)

    async def run():
        turns = StreamScheduler()
        for index in (*range(2 * STREAMS_PER_ITERATION + 1), 0):
            turns.enqueue(Stream(index))
        for _ in range(4):
            served.append([])
            await asyncio.sleep(0)

    asyncio.run(run())
    size = STREAMS_PER_ITERATION
    assert served == [[*range(size)], [*range(size, 2 * size)], [2 * size], []]

import asyncio

from modelkiln_service.store.fair_semaphore import FairSemaphore


def order_of(waiters, cancelled=()):
    """Each is a peer, and how long it yields."""

    async def main():
        async def wait(number, *arguments):
            await places.acquire(*arguments)
            served.append(number)
            await asyncio.sleep(0)
            places.release()

        places, served = FairSemaphore(1), []
        await places.acquire("holder")
        tasks = [asyncio.create_task(wait(number, *each)) for number, each in enumerate(waiters)]
        await asyncio.sleep(0)
        places.release()
        for number in cancelled:
            tasks[number].cancel()
        await asyncio.wait(tasks)
        await places.acquire("last")
        assert places.locked()
        return served

    return asyncio.run(main())


def test_peers_take_turns():
    assert order_of([("a", 0), ("a", 0), ("a", 0), ("b", 0), ("b", 0)]) == [0, 3, 1, 4, 2]


def test_one_that_yields_goes_after_those_that_came_later():
    assert order_of([("a", 1000), ("b", 100), ("c", 0)]) == [2, 1, 0]


def test_no_place_is_lost_to_a_waiter_that_is_cancelled_before_or_after_it_got_one():
    assert order_of([("a", 0), ("b", 0), ("a", 0), ("c", 0)], cancelled=[0, 1]) == [3, 2]

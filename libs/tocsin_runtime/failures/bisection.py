"""Bisection, which finds the items that make a batch fail."""

from collections.abc import Awaitable, Callable


async def bisect_batch[T](
    items: list[T],
    process: Callable[[list[T]], Awaitable[object]],
    on_failure: Callable[[T, Exception], Awaitable[object]],
) -> None:
    """Call `process` on `items`. If it raises, repeat with each half of `items`.

    Call `on_failure` for each single item on which `process` raises.
    """
    try:
        await process(items)
        return
    except Exception as error:
        if len(items) == 1:
            await on_failure(items[0], error)
            return
    middle = len(items) // 2
    await bisect_batch(items[:middle], process, on_failure)
    await bisect_batch(items[middle:], process, on_failure)

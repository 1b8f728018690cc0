"""What a router answers to `/flush_cache`."""


def flush_reply(problems: dict[str, str | None]) -> tuple[int, dict[str, object]]:
    """Takes each worker's name, with why it was not flushed. Returns the status too."""
    failed = [{"worker": name, "error": problem} for name, problem in problems.items() if problem]
    flushed = len(problems) - len(failed)
    status, word = (
        (400, "failed") if not flushed else (206, "partial_success") if failed else (200, "success")
    )
    return status, {
        "status": word,
        "message": f"flushed the caches of {flushed} of {len(problems)} workers",
        "workers_flushed": flushed,
        "total_workers": len(problems),
        "failed": failed,
    }

"""pytest's `-k` expressions. Its parser is private, and this is its only use."""

from collections.abc import Callable

from _pytest.mark.expression import Expression

from ..errors import BenchError


def compile_matcher(expression: str) -> Callable[[str], bool]:
    try:
        compiled = Expression.compile(expression)
    except Exception as error:  # The type differs between pytest releases.
        raise BenchError(f"-k {expression!r} is not a valid expression: {error}") from None
    return lambda id: not expression.strip() or compiled.evaluate(lambda word, /, **_: word.lower() in id.lower())

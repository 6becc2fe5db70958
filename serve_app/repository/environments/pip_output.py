"""The cause of a failed install, out of all that pip printed."""

import re

_MOST_CHARACTERS = 700
_CAUSE = re.compile(
    r"(?:ERROR|error): (?!ResolutionImpossible|subprocess-exited|Ignored the following)(.+)"
    r"|(The user requested .+|\S+ \S+ depends on .+|(?:Expected sha|Got  ).+)"
    r"|(\w+(?:Error|Exception): .+)"
)
_UNREACHABLE = re.compile(r"Retrying .* after connection broken by '(.+)': \S*$")


def without_credentials(text: str) -> str:
    """Hide the user, password and query of each URL in a text, since any may be a token."""
    text = re.sub(r"(?<=://)\S*@", "****@", text)
    return re.sub(r"(://[^\s?]*\?)\S+", r"\1****", text)


def cause_in(output: str) -> str:
    lines = [line.strip() for line in without_credentials(output).splitlines() if line.strip()]
    found = [match[match.lastindex or 0] for match in map(_CAUSE.match, lines) if match]
    # To pip, an index that it cannot reach is one that lacks the package.
    unreachable = [match[1] for match in map(_UNREACHABLE.search, lines) if match]
    if unreachable:
        reason = re.sub(r"<.*?>[:,] ?", "", unreachable[-1])
        found.append(f"an index could not be reached: {reason}")
    shortened = []
    for text in found:
        text = re.sub(r"(\(from versions: ).{60,}?(, .{1,60}\))", r"\1...\2", text)
        shortened.append(" ".join(text.split()).rstrip("."))
    cause = "; ".join(dict.fromkeys(shortened))
    cause = re.sub(r"-r wanted\.txt \(line \d+\)", "a requirement", cause)  # Not the user's line.
    cause = cause.replace("The user requested (constraint)", "the server or a constraint needs")
    return (cause or "".join(lines[-1:]))[:_MOST_CHARACTERS]

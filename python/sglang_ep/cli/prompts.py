"""What `verify` asks. The subjects differ so that the tokens reach many experts."""

import json
import random
from pathlib import Path

from sglang_ep.formats.faults import naming, require_size

PROMPTS = (
    "The lighthouse keeper counted the steps twice, since there had been one more on the way down than on the way up.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    if len(ordered) % 2:",
    "A tank holds 480 litres and drains at 12 litres a minute. After a quarter of an hour it holds 480 - 12 * 15 =",
    "Le marché ouvre à l'aube, et les pêcheurs y apportent ce que la nuit leur a laissé. Ce matin-là, pourtant,",
    "山里的小村子只有一条路通向外面。每到冬天，大雪封住路口，村民们就",  # noqa: RUF001
    "SELECT region, COUNT(*) AS orders FROM sales WHERE shipped_at IS NULL AND total > 250 GROUP BY",
    "The tenant shall return the premises in the condition in which they were received, fair wear excepted, unless",
    "Enzymes lower the activation energy of a reaction without being used up. When the temperature rises too far,",
    "Der Zug hatte vierzig Minuten Verspätung, und als er endlich einfuhr, stand auf dem Bahnsteig nur noch",
    '{"sensor": "boiler-7", "readings": [71.5, 72.0, 74.25], "unit": "celsius", "alarm": false, "history": [{',
    "Para hacer una buena tortilla, corta las patatas en láminas finas y fríelas despacio. Mientras tanto,",
    "Let f be continuous on [0, 1], with f(0) < 0 < f(1). To show that f has a root, take the set of all x such that",
    "Customer: my parcel says delivered but there's nothing here!! Agent: Sorry about that. Let me check",
    "Поезд остановился посреди степи, и проводник объявил, что дальше придётся",
    "Revenue rose 4.2% in the third quarter, while operating margin narrowed to 11% as freight and wages",
    "#include <stdio.h>\n\nint main(void) {\n    for (unsigned mask = 1u; mask != 0; mask <<= 1) {\n        printf(",
)
# Low enough for any vocabulary, which a server does not report.
_IDS, _LENGTH = range(3, 128), 48


def token_prompts() -> list[list[int]]:
    """For a server with no tokenizer."""
    generator = random.Random(0)
    return [generator.choices(_IDS, k=_LENGTH) for _ in PROMPTS]


def read_prompts(path: Path) -> list[str]:
    with naming(path):
        require_size(path.stat().st_size, "the file", 16 * 2**20)
        content = path.read_bytes()
        if not (
            prompts := [line for line in content.decode(json.detect_encoding(content)).splitlines() if line.strip()]
        ):
            raise ValueError("it is empty")
        return prompts

"""What was skipped, changed or found wrong, by kind and place."""

from collections import defaultdict


class Findings:
    def __init__(self) -> None:
        self.places: dict[str, list[str]] = defaultdict(list)

    def add(self, kind: str, place: object) -> None:
        self.places[kind].append(str(place))

    def __len__(self) -> int:
        return sum(map(len, self.places.values()))

    def describe(self, most: int | None = None) -> str:
        """Each kind with its count, over at most `most` of its places."""
        lines = []
        for kind, places in self.places.items():
            shown = places[:most]
            lines += [f"{kind}: {len(places):,}", *(f"  {place}" for place in shown)]
            if len(shown) < len(places):
                lines.append(f"  and {len(places) - len(shown):,} more")
        return "\n".join(lines)

"""Step lists with seeded damage, as jobs for tests/regions/run_texts.cc."""

import random
import re

from support.random_regions import random_region

NUMBERS = ("0", "1", "2", "3", "7", "-1", "-2", "", "1048576", "2147483648", "9223372036854775807")
NUMBERS += ("-9223372036854775808", "99999999999999999999", "nan", "inf", "0.5", "1e-45")
TYPES = ("f32", "f16", "bf16", "bool", "i8", "u8:0.1:3", "i8:0.5:0", "i4:1:0", "u16:0:0", "i16:2:9")


def damaged(text, chance):
    def replace(pattern, choices):
        match = chance.choice(list(re.finditer(pattern, text)))
        return text[: match.start()] + chance.choice(choices) + text[match.end() :]

    kind = chance.randrange(10)
    if kind < 4:
        return replace(r"(?<=[=, ])-?[\d.]+", NUMBERS)
    if kind < 6:
        return replace(r"(?<=[=, ])[t%]\d+", [*re.findall(r"[t%]\d+", text), "s1", "t99999"])
    if kind == 6:
        return replace(r"\b(f32|f16|bf16)\b", TYPES)
    if kind == 7:
        return replace(r"(?<= )[^ \n]+", ["", *text.split()])
    if kind == 8:
        return replace(r"(?s).", ["", *"\0\t\n\r ,|=%:-x9é"])
    return text[: chance.randrange(len(text))]


def job(region, text):
    shapes = [number for x in region.feeds.values() for number in (x.ndim, *x.shape)]
    return " ".join(map(str, [len(region.feeds), *shapes, len(text.encode()), text])).encode()


def damaged_jobs(seeds, each):
    for seed in seeds:
        chance = random.Random(seed)
        region = random_region(
            seed, chance.choice(TYPES[:3]), most_elements=600, has_blocks=seed % 3 == 0
        )
        yield from (job(region, damaged(region.text, chance)) for _ in range(each))

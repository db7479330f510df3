"""The concepts on which anchoring is measured. No fit and no choice of setting sees the test words or the prompts."""

from typing import NamedTuple

import gender_task
from gender_task import pairs


class Readout(NamedTuple):
    """Prompts for a word, and the two answers between which its concept decides."""

    prompts: list[str]
    answers: tuple[str, str]


class Task(NamedTuple):
    """Pairs of words to fit on, to tune the other methods on, and to test on. The first read-out is the main one."""

    templates: list[str]
    fit: list[tuple[str, str]]
    tune: list[tuple[str, str]]
    test: list[tuple[str, str]]
    readouts: list[Readout]


TASKS = {
    "gender": Task(
        gender_task.FIT_TEMPLATES,
        gender_task.FIT,
        gender_task.TUNE,
        gender_task.TEST,
        [
            Readout(gender_task.PROMPT_TEMPLATES, (" he", " she")),
            Readout(["The {} picked up", "The {} forgot", "Later the {} phoned"], (" his", " her")),
            Readout(["The {} is known as", "Please welcome our {},", "The {} signed as"], (" Mr", " Mrs")),
        ],
    ),
    "number": Task(
        [
            "The {}",
            "I saw the {}",
            "Yesterday the old {}",
            "They asked about my {}",
            "We like your {}",
            "Look at the new {}",
        ],
        pairs(
            "dog/dogs car/cars house/houses book/books teacher/teachers tree/trees idea/ideas city/cities "
            "child/children bird/birds law/laws game/games"
        ),
        pairs("horse/horses road/roads doctor/doctors song/songs window/windows plan/plans"),
        pairs(
            "farmer/farmers bridge/bridges letter/letters island/islands engine/engines rule/rules pilot/pilots "
            "bottle/bottles village/villages mistake/mistakes tooth/teeth market/markets"
        ),
        [
            Readout(["She thinks the {}", "Of course, his {}", "The {} in question"], (" is", " are")),
            Readout(["Last year the {}", "He said that her {}", "At first the {} here"], (" was", " were")),
            Readout(["So far the {}", "Since then their {}", "By now the {} there"], (" has", " have")),
        ],
    ),
    "tense": Task(
        ["He {}", "She {}", "The team {}", "My friend often {}", "It seems that nobody {}", "In the story a child {}"],
        pairs(
            "walked/walks played/plays said/says took/takes wanted/wants looked/looks came/comes worked/works "
            "knew/knows asked/asks gave/gives tried/tries"
        ),
        pairs("jumped/jumps wrote/writes called/calls ran/runs waited/waits spoke/speaks"),
        pairs(
            "laughed/laughs stayed/stays won/wins moved/moves slept/sleeps agreed/agrees sang/sings returned/returns "
            "fell/falls stopped/stops paid/pays smiled/smiles"
        ),
        [
            Readout(
                ["The farmer {} because it", "Our neighbor {}, and there", "The driver {} when the road"],
                (" was", " is"),
            ),
            Readout(
                ["The farmer {} because he", "Our neighbor {}, but she", "The driver {} after he"], (" had", " has")
            ),
            Readout(
                ["The farmer {}, but he", "Our neighbor {}, though she", "The driver {}, and so"], (" did", " does")
            ),
        ],
    ),
}

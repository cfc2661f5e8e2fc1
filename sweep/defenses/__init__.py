from sweep.defenses.adversarial_training import AdversarialTraining
from sweep.defenses.base import Defense
from sweep.defenses.bit_squeeze import BitSqueeze
from sweep.defenses.chain import Chain
from sweep.defenses.jpeg import Jpeg
from sweep.defenses.median import Median
from sweep.defenses.randomised import Noise, ResizePad

DEFENSES: dict[str, type[Defense]] = {
    defense.name: defense for defense in (BitSqueeze, Median, Jpeg, Noise, ResizePad, Chain, AdversarialTraining)
}

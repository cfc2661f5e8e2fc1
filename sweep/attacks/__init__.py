"""The attacks, and the forms that they are written in: batched (`base`), as a generator, or as an ensemble."""

from sweep.attacks.apgd import Apgd
from sweep.attacks.autoattack import AutoAttack
from sweep.attacks.base import AttackKind
from sweep.attacks.bim import Bim
from sweep.attacks.boundary import Boundary
from sweep.attacks.cascade import Cascade
from sweep.attacks.ea import Ea
from sweep.attacks.fab import Fab
from sweep.attacks.hopskipjump import HopSkipJump
from sweep.attacks.mga import Mga
from sweep.attacks.mi_fgsm import MiFgsm
from sweep.attacks.pgd import Pgd
from sweep.attacks.rays import Rays
from sweep.attacks.simba import Simba
from sweep.attacks.square import Square

ATTACKS: dict[str, type[AttackKind]] = {
    attack.name: attack
    for attack in (
        *(Ea, Bim, Pgd, Simba, HopSkipJump, Boundary, Mga, Square),
        *(Rays, Apgd, Fab, AutoAttack, Cascade, MiFgsm),
    )
}

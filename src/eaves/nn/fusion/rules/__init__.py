"""The fusions: one file each. A call is offered to them in the order of `RULES`."""

from eaves.nn.fusion import operations  # noqa: F401  Importing the operations registers their calls.
from eaves.nn.fusion.graph import Rule
from eaves.nn.fusion.rules.activation import FuseActivation
from eaves.nn.fusion.rules.aliases import AliasOfInput, AliasOfResult
from eaves.nn.fusion.rules.autocast import CastOnce, TypeForLinear
from eaves.nn.fusion.rules.bias import CancelBias, DeferBias
from eaves.nn.fusion.rules.concatenation import ExtendConcatenation
from eaves.nn.fusion.rules.elementwise import BiasIntoActivation, GatedActivation, ScaleIntoAdd
from eaves.nn.fusion.rules.head import DeferHead, FollowLogits, LossWithoutLogits
from eaves.nn.fusion.rules.layer_norm import AliasOfStream, EnterTransformer, SumIntoNorm
from eaves.nn.fusion.rules.modulation import NumberOvertakes, ScaleIntoNorm, ShiftIntoNorm
from eaves.nn.fusion.rules.norm_pair import PairNorms
from eaves.nn.fusion.rules.normed_depthwise import NormIntoDepthwise, NormIntoWeights
from eaves.nn.fusion.rules.pooled_norm import PoolBeforeNorm
from eaves.nn.fusion.rules.pooling import FasterMaxima, FasterPool
from eaves.nn.fusion.rules.residual import FuseResidual
from eaves.nn.fusion.rules.resizing import FasterResize
from eaves.nn.fusion.rules.result_type import ResultForConsumer
from eaves.nn.fusion.rules.squeeze_excitation import Gate, MeanWithViewGradient
from eaves.nn.fusion.rules.unbind import UnbindInMemoryOrder
from eaves.nn.fusion.rules.waiting import ActivationWaits, LinearWaits, ProductWaits, SumWaits

RULES: tuple[Rule, ...] = (
    FuseActivation(),
    PairNorms(),
    FuseResidual(),
    ResultForConsumer(),
    NormIntoDepthwise(),
    NormIntoWeights(),
    AliasOfResult(),
    ExtendConcatenation(),
    AliasOfInput(),
    CancelBias(),
    DeferBias(),
    PoolBeforeNorm(),
    FasterPool(),
    FasterMaxima(),
    FasterResize(),
    MeanWithViewGradient(),
    Gate(),
    DeferHead(),
    FollowLogits(),
    LossWithoutLogits(),
    EnterTransformer(),
    SumIntoNorm(),
    AliasOfStream(),
    NumberOvertakes(),
    ScaleIntoNorm(),
    ShiftIntoNorm(),
    BiasIntoActivation(),
    GatedActivation(),
    ScaleIntoAdd(),
    TypeForLinear(),
    CastOnce(),
    UnbindInMemoryOrder(),
    SumWaits(),
    ProductWaits(),
    ActivationWaits(),
    LinearWaits(),
)

# Each operation lists its own rules, so that a call never searches through the others.
for _consumer in {consumer for rule in RULES for consumer in rule.consumers}:
    _own = [rule for rule in RULES if issubclass(_consumer, rule.consumers)]
    _consumer.fusions = tuple(rule for rule in _own if rule.producer is not None)
    _consumer.rules_in_transformers = tuple(rule for rule in _own if rule.producer is None)
    _consumer.rules = tuple(rule for rule in _consumer.rules_in_transformers if not rule.for_transformers)

from .harness.clients import (
    Stage as Stage,
    backoff_client as backoff_client,
    seawall_client as seawall_client,
)
from .harness.loads import Call as Call, Load as Load
from .harness.result import Result as Result
from .harness.runner import run_scenario as run_scenario
from .harness.scenario import (
    BUILT_IN as BUILT_IN,
    Scenario as Scenario,
    load_scenario as load_scenario,
    read_scenario as read_scenario,
)
from .simulator.batches.wire import BatchRequest as BatchRequest
from .simulator.behaviour import (
    Batches as Batches,
    Behaviour as Behaviour,
    Flex as Flex,
    Limit as Limit,
    Phase as Phase,
)
from .simulator.embeddings import vector_for as vector_for
from .simulator.meters import Account as Account
from .simulator.provider import Provider as Provider
from .simulator.server import serve as serve
from .simulator.steps import (
    Answer as Answer,
    Fail as Fail,
    Hang as Hang,
    Raw as Raw,
    Received as Received,
    Reset as Reset,
)
from .simulator.transport import SimulatedTransport as SimulatedTransport

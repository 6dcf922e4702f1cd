from .agents.agent import Agent as Agent
from .agents.approvals import (
    ApprovalRequired as ApprovalRequired,
    Decision as Decision,
    RunState as RunState,
)
from .agents.blocking import (
    BlockingAgent as BlockingAgent,
    BlockingAgentStream as BlockingAgentStream,
)
from .agents.create import create_agent as create_agent
from .agents.events import (
    AgentEvent as AgentEvent,
    ApprovalNeeded as ApprovalNeeded,
    FellBack as FellBack,
    ReasoningDelta as ReasoningDelta,
    TextDelta as TextDelta,
    ToolEnded as ToolEnded,
    ToolStarted as ToolStarted,
    TurnStarted as TurnStarted,
)
from .agents.loop.frame import RunContext as RunContext, run_context as run_context
from .agents.results import (
    AgentResult as AgentResult,
    MaxTurnsError as MaxTurnsError,
    MaxUsageError as MaxUsageError,
)
from .agents.stream import AgentStream as AgentStream
from .agents.tools.functions import Tool as Tool, idempotency_key as idempotency_key
from .agents.tools.server_config import MCPServerConfig as MCPServerConfig
from .core.calls.hooks import (
    DecisionEvent as DecisionEvent,
    FailureEvent as FailureEvent,
    Hooks as Hooks,
    OverflowEvent as OverflowEvent,
    Recovery as Recovery,
    ToolFailureEvent as ToolFailureEvent,
)
from .core.calls.options import CallKeywords as CallKeywords
from .core.calls.runtime import Runtime as Runtime, open_runtime as open_runtime
from .core.calls.stream import Stream as Stream
from .core.calls.unfinished import InvalidAnswerError as InvalidAnswerError
from .core.config.loading import ConfigSource as ConfigSource, load_config as load_config
from .core.telemetry.events import CallEnded as CallEnded, Event as Event
from .core.telemetry.statistics import (
    EndpointStatistics as EndpointStatistics,
    TenantStatistics as TenantStatistics,
)
from .durability.tables.results import Row as Row, RowError as RowError, Rows as Rows
from .durability.workers import (
    BlockingQueue as BlockingQueue,
    Job as Job,
    JobError as JobError,
    JobEvent as JobEvent,
    JobFailure as JobFailure,
    JobQueue as JobQueue,
    JobRequest as JobRequest,
    JobResult as JobResult,
    JobState as JobState,
    JobStep as JobStep,
    Schedule as Schedule,
    Wait as Wait,
    Worker as Worker,
    open_queue as open_queue,
    open_queue_sync as open_queue_sync,
)
from .durability.workers.testing import TestQueue as TestQueue, open_test_queue as open_test_queue
from .durability.workflows import (
    Workflow as Workflow,
    job_result as job_result,
    patched as patched,
    receive as receive,
    restart as restart,
    sleep as sleep,
    start_job as start_job,
    step as step,
)
from .durability.workflows.frameworks import durable as durable
from .gateway.asgi import Gateway as Gateway
from .hosts.blocking import (
    BlockingRuntime as BlockingRuntime,
    BlockingStream as BlockingStream,
    open_runtime_sync as open_runtime_sync,
)
from .hosts.client import http_client as http_client
from .hosts.toolkit import (
    CircuitBreaker as CircuitBreaker,
    create_circuit_breaker as create_circuit_breaker,
    create_error_handler as create_error_handler,
    get_user_message as get_user_message,
    is_retryable as is_retryable,
    retry as retry,
    retry_if as retry_if,
    retry_with_backoff as retry_with_backoff,
    try_operations as try_operations,
    with_fallback as with_fallback,
)
from .journal.lookalikes import step_key as step_key
from .journal.steps import Journal as Journal
from .providers.apis.conversation import (
    ChatRequest as ChatRequest,
    Citation as Citation,
    Delta as Delta,
    Join as Join,
    Prompt as Prompt,
    Reply as Reply,
    ToolCall as ToolCall,
    ToolCallDelta as ToolCallDelta,
)
from .providers.apis.embeddings.vectors import Embeddings as Embeddings, Vector as Vector
from .providers.apis.images import Image as Image
from .providers.auth.credentials import Endpoint as Endpoint
from .providers.auth.tokens import TokenSource as TokenSource
from .stores.chargeback import Spending as Spending
from .vocabulary import (
    AgentError as AgentError,
    Attempt as Attempt,
    AuthenticationError as AuthenticationError,
    AuthorizationError as AuthorizationError,
    Balance as Balance,
    Budget as Budget,
    BudgetError as BudgetError,
    CircuitOpenError as CircuitOpenError,
    Classification as Classification,
    ClosedError as ClosedError,
    Config as Config,
    ContentPolicyError as ContentPolicyError,
    ContextLengthError as ContextLengthError,
    ContextOverflow as ContextOverflow,
    EndpointConfig as EndpointConfig,
    ErrorKind as ErrorKind,
    FallbackConfig as FallbackConfig,
    Limits as Limits,
    MCPError as MCPError,
    MCPInputValidationError as MCPInputValidationError,
    ModelError as ModelError,
    OverloadedError as OverloadedError,
    Price as Price,
    ProviderConfig as ProviderConfig,
    QuotaError as QuotaError,
    RateLimitError as RateLimitError,
    RequestClass as RequestClass,
    RetryPolicy as RetryPolicy,
    StateChanged as StateChanged,
    StoreError as StoreError,
    TenantConfig as TenantConfig,
    TimeoutError as TimeoutError,
    ToolExecutionError as ToolExecutionError,
    TransportError as TransportError,
    Usage as Usage,
    ValidationError as ValidationError,
    error_from_response as error_from_response,
    wrap_error as wrap_error,
)

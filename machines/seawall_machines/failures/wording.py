"""The phrases in which providers say what went wrong.

A pattern is a regular expression over whole words, blind to case, digits, punctuation and a plural
s, so `rate limit` stands for `RateLimitReached` and `rate_limit_error` too. `throttl*` is any word
that starts so, `~3` is up to three other words of the same sentence, `!retry` is not after that
word, and `not` is also `n't` and `cannot`. Each Chinese character is a word. A capital may
start a word, so `o auth` is `OAuth` and `oauth`. Each alternative needs a sample in the tests'
`phrases.txt`.
"""

import re
from functools import cache, lru_cache
from typing import NamedTuple


class Rule(NamedTuple):
    subtype: str
    pattern: str
    is_firm: bool = False  # it holds even where the status or the code says "rate limit"


_SPENT = "(exhausted|depleted|exceeded|reached|used up|ran out|run out|expired)"
_OVER = "(exceed*|too (long|large|big|many|high)|(longer|larger|greater|more) than|over the)"
_CAPPED = f"({_OVER}|less than|at most|above|(max|maximum) (allowed|value)|range|between)"
_KEY = "(api key|(access|api|security|auth|authentication|bearer|o auth|session) token|credential)"
_HOLDER = "(account|organi(z|s)ation|org|project|workspace|team|subscription|tenant)"
_FEATURE = """(image|vision|audio|video|pdf|multi modal|tool|function call*|streaming|thinking
    | reasoning|json|response format|structured output|system (message|role|prompt)|logprob)"""
_OUTPUT = "(max|maximum) (new|output|completion)? token"

# An allowance for an hour or longer, which may or may not refill bit by bit.
LONG_ALLOWANCE = Rule("quota_exhausted", """usage (limit|cap|quota) | (tpd|rpd) (rate)? limit
    | (request|token|model|call|message|quota|limit) (per|by) (day|week|month)
    | (request|token|call) (day|week|month) | key limit exceeded
    | (daily|weekly|monthly) ~4 (limit|quota|credit|allo*|cap|budget|usage)
    | (hour|day|week|month) (allocated)? quota | (session|plan|inference|trial) limit
    | (limit|quota) for (today|the day|this (month|week|billing)) | (again|resets) tomorrow
    | free (tier|trial|plan|quota|usage|credit|allo*) ~5 (exhausted|expired|used|ended)
    | free ~1 (quota|usage) exceeded | free tier only
    | (exhausted|used up) ~3 (free|allowance|allocation) | 使用上限 | 小时 ~3 (限制|限额) | 超过套餐
    | 用量 ~2 (超过|上限)
    | (每日|今日|当日|每天|每周|本周|每月|本月) ~12 (上限|限额|限制|用完)""", True)  # fmt: skip
SHORT_ALLOWANCE = "per (min|minute|sec|second) | rpm | tpm | qps | 每分钟"
# Alibaba's limit on tokens a minute comes with the code and the words of OpenAI's spent quota.
THROTTLE = "!free !hour !week !month allocated quota exceeded"
THROTTLE_LINK = "error-code#token-limit"

# The first rule that matches wins.
RULES = (
    Rule("forbidden", """
        (account|resource|access|organization) ~4
            (blocked|suspended|terminated|banned|deactivated) ~9 (violat*|abuse)""", True),
    Rule("content_policy", """
        content (polic*|filter*|management|exists risk|blocked|safety|security) | !fair usage polic*
        | flagged | moderation | safety (system|filter|check|reason|polic*)
        | guardrail (intervened|violation) | violated guardrail | prompt injection | jailbreak
        | (blocked|rejected|filtered) ~4 (safety|guardrail) | high risk | data inspection
        | (cyber|bio) policy | responsible ai | (input|output) (new)? sensitive | risk control
        | (content|prompt|input|output|request|message) ~3 violat* ~4 (polic*|guideline|term)
        | (inappropriate|sensitive|prohibited|unsafe|harmful) (content|information|word|material)
        | (contain*|detected) ~2 (inappropriate|sensitive|prohibited|unsafe|harmful|nsfw) | 敏感
        | 不安全 | 违规 | 不合规 | 内容 ~2 (审核|安全|审查)"""),
    # These go on to quote the caller's names, or another server's error.
    Rule("invalid_request", f"""invalid (json)? schema | tool use failed | extra input
        | (unknown|unsupported|unrecognized) (param|parameter|field|request argument|content)
        | found that (support|can handle) | param require | jinja | parse grammar
        | thought signature
        | (while|error|failed to|unable to) (download*|fetch*|retriev*) ~2 (image|file|url|tool)
        | while downloading | max token must be greater than
        | (invalid|unsupported|unknown) model (param*|feature|option|input|output)
        | {_FEATURE} ~3 not (supported|enabled) | not support ~1 {_FEATURE}
        | (for|with|by|on) (this|the)? model ~2 not (supported|available)"""),
    # Only long requests are refused, so the account is not spent.
    Rule("context_length", """(usage|credit) (is|are)? required for ~1 context | max size token
        | support only ~1 context""", True),
    Rule("quota_exhausted", f"""
        (insufficient|not enough|not have enough|out of|no (remaining)?)
            (account|user|wallet|available|prepaid|api)? (credit|balance|fund|points)
        | (any|all available) (credit|fund) | require more credit | out of (extra usage|quota)
        | (credit|balance|funds|points) (is|are|has been|have been)? (too low|insufficient|not
            enough|negative|(limit)? {_SPENT})
        | (exhausted|depleted|used up|used all) ~4 (credit|balance|points)
        | positive (credit)? balance | (insufficient|not enough) (user|token)? quota
        | quota (is)? not enough | exceeded current quota | no resource package
        | payment (method)? (is)? (required|failed|declined) | (no|invalid) payment
        | account (is)? (not active|inactive) ~4 billing | from quota was rejected | past due
        | unpaid | arrear* | good standing
        | (account|payment|bill|invoice|balance) (is|are)? overdue
        | overdue (account|payment|bill|balance) | spend* (limit|cap)
        | billing (not|reached|error|hard|limit|issue|disabled|to be enabled)
        | billing (account)? ~4 (disabled|closed|delinquent|not (enabled|active))
        | !thinking !token !retry !reasoning budget ~2 (exceeded|exhausted) | (exceeded|over) budget
        | budget limit | crossed budget
        | (plan|subscription|package|trial) (has|is)? (expired|ended|lapsed) | 余额 | 欠费
        | (额度|配额|积分) ~3 (不足|用尽|用完|耗尽) | 套餐 ~2 (到期|过期)""", True),
    LONG_ALLOWANCE,
    Rule("request_too_large", """
        (request|payload|entity|body|image|file|pdf) (size|is|was)? too (large|big)
        | exceed* ~5 (mb|mi b|byte|megabyte) | (payload|body|message|image|file) size ~3 exceed*
        | request exceeds the maximum size | request ~2 larger than ~3 (per min*|tpm)""", True),
    Rule("forbidden", f"""(plan|subscription|tier) ~2 not ~1 (include|support|allow|cover)
        | model ~4 require ~3 (subscription|plan)
        | not (available|included) (on|in) your ~2 (plan|tier)
        | {_HOLDER} ~4 (disabled|suspended|deactivated|banned|terminated|restricted|on hold)
        | unavailable for account | 封禁 | 套餐 ~4 (未开放|不支持)""", True),
    Rule("model_unavailable", """overload* | (at|over|no|of|insufficient) (max*|full)? capacity
        | capacity (temporarily)? (exhausted|exceeded|limit|constraint) | degraded function
        | (high|heavy) (demand|traffic|load) | (service|temporarily|currently) unavailable
        | loading model | (currently|still|model is) loading | warming up | model (is)? not ready
        | (server|service|system|model|worker|slot) (is|are)? (too|currently)? busy
        | queue (is)? (full|exceeded)
        | no (healthy|available) (upstream|worker|slot|server|instance) | crashed
        | model (is|was)? unloaded | (failed to|unable to|not) load (the)? model | out of memory
        | (endpoint|model) is (paused|starting|initializing) | under maintenance | 繁忙 | 访问量过大
        | 过载 | 负载 ~2 (饱和|过高|较高)"""),
    Rule("rate_limit", """rate limit* | too many (concurrent|parallel)? (request|connection)
        | throttl* | resource exhausted | (request|token|querie) per (min|minute|sec|second)
        | wait before trying | (concurrency|concurrent request|qps|rpm|tpm) ~1 (limit|exceeded)
        | request (limit|frequency) | too (frequent*|quickly) | 限流 | 频繁 | 频率 | 速率
        | 并发"""),
    # A rate limit may come with the same offer, so these yield to it.
    Rule("quota_exhausted", """(purchase|buy|add) (more)? (credit|fund) | please (recharge|top up)
        | (valid|add a) (payment|credit card) | 充值"""),
    Rule("invalid_auth", f"""(invalid|valid|incorrect|wrong|bad|expired|missing|no) x? {_KEY}
        | {_KEY} ~5 (invalid|incorrect|not (valid|found)|expired|revoked|leaked|disabled|missing)
        | unauthenticated | (authentication|authorization) (error|fail*|required) | ^unauthorized
        | invalid (authentication|authorization) | subscription key | login fail*
        | (无效|过期) 的? (令牌|密钥) | (令牌|密钥) ~3 (无效|过期) | (鉴权|认证|身份验证) 失败"""),
    Rule("forbidden", f"""{_HOLDER} ~6 (not (allowed|authorized) to|be verified to use)
        | (location|region|territory|country) (is)? not supported | unsupported (countr*|region)
        | not (available|supported|allowed) (in|from) your (region|country|location)
        | not have access to (the|this)? model | access to ~2 model ~2 (denied|not allowed)
        | operation not allowed | only authorized for | use case details
        | term (acceptance|required) | 无权"""),
    Rule("context_length", f"""context (length|window|size|limit|overflow) | (max|maximum) context
        | max (model|seq|sequence|total|prompt|input) (len|length|token) | n ctx
        | input token max (new)? token | max token must be at least got | max token of exceeded
        | {_OVER} ~4 context | context ~2 (exceeded|full|too long)"""),
    Rule("max_tokens", f"""{_OUTPUT} ~9 {_CAPPED} | (range|value) (of|for) {_OUTPUT}
        | (output|completion) token ~4 {_OVER} | {_OVER} ~4 (output|completion) (token|limit)
        | support at most completion token | max token ~6 (范围|超过|非法)"""),
    Rule("context_length", f"""
        (prompt|input|message|conversation|text|history) (token)? (is|are|was)? too (long|large)
        | (input|prompt|sequence|model|message) (max)? length | too many ~2 token
        | (input|prompt|total|message|request|of) token ~7 {_OVER} | token (count|length) ~4 {_OVER}
        | token limit | max token per request | (prompt|input|conversation) ~1 (exceed*|longer than)
        | {_OVER} ~4 (number of|allowed|max|maximum) token | must have less than token
        | reduce (the|your) (length|prompt|input) | content length exceed* | too large for model
        | 超长 | 过长 | (上下文|长度|token) ~8 (超过|超出|超限) | (超过|超出) ~8 (上下文|长度)"""),
    Rule("model_not_found", """
        (model|deployment) ~6 !file !tool !item !function not (be)? (found|exist)
        | (model|deployment) ~6 (decommissioned|retired|discontinued|end of (its)? life)
        | model ~6 no longer (available|supported|served) | not support (chat|generate)
        | (invalid|unknown|unsupported|unavailable|no such|not a valid|not find|non serverless)
            model
        | model (identifier|id|name)? ~2 (is|has been) (invalid|deprecated|removed|disabled)
        | model (identifier|id|name)? (invalid|deprecated) | supported (api)? model name
        | model ~3 not (supported|available|deployed|open|loaded|activated|servable)
        | no model loaded | no (available model)? endpoint (found|available) | no available model
        | not a chat model | no healthy deployment | endpoint (is)? not running
        | throughput ~1 not supported | operation does not work with
        | 模型 ~6 (不存在|下线|未开通)"""),
)  # fmt: skip

# A 400 that mentions one of these is settled, whatever else it says.
MENTIONS = (
    Rule("content_policy", "content (policy|filter*)"),
    Rule("context_length", "context (length|window) | maximum context"),
)
# Where no rule matches. Local servers and gateways give a 400 or a 500 for whatever went wrong.
_SPENT_QUOTA = Rule("quota_exhausted", f"quota ~2 {_SPENT} | {_SPENT} ~3 quota")
_TIMEOUT = Rule("timeout", "(request|read|upstream) (timed out|timeout) | deadline exceeded | 超时")
LAST_RESORTS = {
    400: (_SPENT_QUOTA, _TIMEOUT, Rule("server_error", "internal server error | again later")),
    401: (_SPENT_QUOTA,),
    403: (_SPENT_QUOTA,),
    500: (
        Rule("invalid_request", """invalid (request|argument|param|parameter|role|image|message)
            | bad request | must alternate
            | (failed to|not) (parse|decode) ~1 (message|image|request) | (is|are|data) required
            | missing (required)? field | validation error"""),
        _TIMEOUT,
    ),
}  # fmt: skip
# What an error inside a 200 would have had for a status, where it gives no number.
IMPLIED = {
    Rule("model_unavailable", "unavailable | bad gateway | gateway time* | connect error"): 503,
    Rule("timeout", "timeout | timed out"): 408,
    Rule("model_not_found", "not found error"): 404,
    Rule("forbidden", "permission | forbidden | access denied | have access"): 403,
    Rule("invalid_request", """invalid (request|argument|value|param*|prompt) | bad request
        | validation"""): 400,
}  # fmt: skip
LIMITS = {
    "concurrency": "concurren* | simultaneous | parallel request | 并发",
    "tokens": "^token | token (count)? (per|rate|limit) | too many token | tpm (limit|rate)",
}

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[\u4e00-\u9fff]|(?P<stop>[.!?](?=\s)|[\0。])")
_SYNTAX = re.compile(r"~(\d+)|!([a-z]+)|([a-z]+)(\*?)|([\u4e00-\u9fff])|\s+")


class Words:
    """A text as the patterns see it."""

    def __init__(self, text: str) -> None:
        self._found = list(_WORD.finditer(text))
        self._line = "".join(["| " if w["stop"] else f"{w[0].lower()} " for w in self._found])

    def has(self, pattern: str) -> bool:
        return bool(_matches(pattern, self._line))

    def matches(self, pattern: str) -> tuple[tuple[int, int], ...]:
        """The numbers of the first and the last word of each match."""
        return _matches(pattern, self._line)

    def span(self, first: int, last: int) -> slice | None:
        """Where those words are in the text, if it has that many."""
        if first < 0 or last >= len(self._found):
            return None
        return slice(self._found[first].start(), self._found[last].end())


@lru_cache(maxsize=1024)  # a storm repeats one error, apart from its numbers
def _matches(pattern: str, line: str) -> tuple[tuple[int, int], ...]:
    found = _compiled(pattern).finditer(line) if line else ()
    return tuple((line.count(" ", 0, m.start()), line.count(" ", 0, m.end()) - 1) for m in found)


@cache  # on first use, to keep the import quick
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(f"(?<![^ ])(?:{_SYNTAX.sub(_expand, pattern)})(?<= )")


def _expand(token: re.Match[str]) -> str:
    gap, not_after, word, star, character = token.groups()
    if gap:
        return f"(?<= )(?:[^ |]+ ){{0,{gap}}}?"
    if not_after:
        return f"(?<!{not_after} )"
    if word == "not":
        return "(?:(?:not|t|cannot) )"
    if word:  # the space is optional, for `apikey` and `ratelimit`
        return f"(?:{word}[a-z]* )" if star else f"(?:{word}s? ?)"
    return f"(?:{character} )" if character else ""

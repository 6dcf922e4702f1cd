"""What a call is likely to use at one endpoint, learned from the usage of earlier answers."""

from msgspec import Struct

from ..records import Usage
from ..ticket import Demand, Payload


class EstimateTuning(Struct, frozen=True):
    first_output: float = 256.0  # The tokens to expect until there has been an answer.
    weight: float = 0.1  # Each estimate is a mean over about ten answers.
    prior: float = 1000.0  # Tiny prompts are mostly template, so they must not set the scale.
    widest_scale: float = 4.0  # From one character a token to sixteen.


class Estimates:
    def __init__(self, tuning: EstimateTuning = EstimateTuning()) -> None:
        self.output = tuning.first_output
        self.scale = 1.0  # Real tokens for each one that was guessed from the characters.
        self._tuning = tuning
        self._has_output = False
        self._real = self._guessed = 0.0

    def learn(self, demand: Demand, payload: Payload, usage: Usage) -> None:
        tuning = self._tuning
        if output := usage.output_tokens:
            self.output += (output - self.output) * (tuning.weight if self._has_output else 1)
            self._has_output = True
        if usage.estimated or not (usage.input_tokens and payload.is_text):
            return
        self._real += usage.input_tokens - self._real * tuning.weight
        self._guessed += demand.prompt_tokens - self._guessed * tuning.weight
        scale = (self._real + tuning.prior) / (self._guessed + tuning.prior)
        widest = tuning.widest_scale
        self.scale = widest if scale > widest else 1 / widest if scale * widest < 1 else scale

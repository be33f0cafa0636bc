"""What to tell a client whose request does not fit."""

from akv.system.api.errors import ApiError
from akv.system.api.plan import Plan
from akv.system.request import TooLongError


def overflow_error(error: TooLongError, plan: Plan) -> ApiError:
    """Agent frameworks recognise overflow by the code and by the wording of the first two sentences."""
    needed = error.prompt_tokens + error.output_tokens
    parts = (
        f" ({error.prompt_tokens} in the prompt, {error.output_tokens} for the reply)" if error.output_tokens else ""
    )
    bound = "" if error.limit == "window" else " on this server, which is the size of its cache"
    message = (
        f"prompt is too long: {needed} tokens > {error.limit_tokens} maximum{parts}. "
        f"This model's maximum context length is {error.limit_tokens} tokens{bound}. {_remedy(error, plan)}"
    )
    if error.output_tokens > 1 and error.prompt_tokens < error.limit_tokens:
        message += f" Or lower max_tokens to {error.limit_tokens - error.prompt_tokens}."
    return ApiError(message, plan.transcript.name, code="context_length_exceeded")


def _remedy(error: TooLongError, plan: Plan) -> str:
    schedule = plan.schedule
    if plan.policy:
        advice = (
            "shorten the prompt or the latest turn" if plan.policy.name == "auto" else "cache_policy auto drops more"
        )
        return f"What the policy {plan.policy} keeps does not fit: {advice}."
    if error.limit == "cache":
        return (
            "Drop earlier messages with drop_message, or start the server with a larger --kv-cache-tokens "
            "(on vLLM, a larger store)."
        )
    if not schedule.drops:
        return (
            "Drop earlier messages with drop_message, and take back their positions with reposition; "
            "cache_policy auto, or --policy auto on the server, does both."
        )
    if not schedule.repositions or max(schedule.repositions) < min(schedule.drops):
        return f"A drop alone frees no positions: add a reposition after it, at message {min(schedule.drops)} or later."
    return "Drop more or sooner with drop_message, and reposition before the positions run out."

"""Telling a replica that is stuck from one that is only slow.

Time alone cannot, since a model may take minutes. So an execution must also be out of character for
the model, and either nobody waits for it, or it computes nothing while the other replicas work.
"""

from collections.abc import Sequence

from deployments.discovery.control_protocol import Activity
from serve_app.config.serve_options import DeploymentOptions

SHARE_OF_TIMEOUT = 2 / 3
"""Of `health_check_timeout_s`. The rest is for the replacement to start."""
_OUT_OF_CHARACTER = 10
"""How many times longer than any execution before."""
_ENOUGH_EXECUTIONS = 20
_IDLE_CORES = 0.2


def why_stuck(own: Activity, others: Sequence[Activity], options: DeploymentOptions) -> str:
    """Why a replica is to be replaced, or nothing. `others` are the model's in other replicas."""
    if own.has_timeout:  # The user has said what is too slow.
        return ""
    executions = sum(each.executions for each in (own, *others))
    longest_s = max(each.longest_s for each in (own, *others))
    if not executions or own.running_s < options.health_check_timeout_s * SHARE_OF_TIMEOUT:
        return ""
    if own.running_s < longest_s * _OUT_OF_CHARACTER:
        return ""
    is_idle = own.cpu < _IDLE_CORES and not own.waits_for_others
    is_well_known = executions >= _ENOUGH_EXECUTIONS
    if own.abandoned and (is_idle or is_well_known):
        return "its clients have left"
    # If the others have stopped too, they all wait for the same thing, such as a database.
    others_work = any(each.last_finished_s < own.running_s - 1 for each in others)
    if is_idle and others_work and is_well_known:
        return "it computes nothing while the other replicas answer"
    return ""

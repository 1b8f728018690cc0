"""Where the cluster key enters. A child process inherits the variable, so the key is in no command line."""

import os

from ...common.auth.cluster_key import KEY_VARIABLE, Trust


def read_trust() -> Trust:
    return Trust.parse(os.environ.get(KEY_VARIABLE, ""))

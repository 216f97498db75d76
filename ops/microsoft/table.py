from functools import partial

from mortise.ops.table import op

microsoft_op = partial(op, domain="com.microsoft")

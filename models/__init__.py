"""The catalog of real models and their benchmark. Nothing in the product imports it."""

import os

# Both peers report usage unless told not to; OpenVINO takes `CI` for that.
os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")

"""All that talks to the OpenCL driver: devices, contexts, transfers and programs."""

/* A libcuda.so.1 that describes one GPU and can do nothing else. Environment variables set its answers. */
#include <stdlib.h>

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

int cuInit(unsigned flags) { return setting("STUB_INIT_STATUS", 0); }
int cuDriverGetVersion(int *version) { *version = setting("STUB_CUDA_VERSION", 12040); return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int number) { *device = number; return 0; }
int cuGetErrorString(int status, const char **text) { *text = "the stub's error"; return 0; }

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int capability = setting("STUB_COMPUTE_CAPABILITY", 89);
    *value = attribute == 75 ? capability / 10 : capability % 10;
    return 0;
}

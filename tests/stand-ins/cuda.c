/* A stand-in for libcuda.so.1. Its GPUs are the UUIDs in CUDA_STAND_IN, and CUDA_VISIBLE_DEVICES chooses among them.
 * Like the real one, it reads that variable at the first cuInit, and never again. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, NOT_INITIALIZED = 3, NO_DEVICE = 100, MOST = 64 };
static char *visible[MOST];
static int count, has_started;

static int split(const char *list, char **items) {
    int length = 0;
    for (char *item = strtok(strdup(list), ", \n"); item && length < MOST; item = strtok(NULL, ", \n")) items[length++] = item;
    return length;
}

int cuInit(unsigned flags) {
    if (has_started++) return count ? OK : NO_DEVICE;
    char *all[MOST], *chosen[MOST], *list = getenv("CUDA_VISIBLE_DEVICES");
    int gpus = split(getenv("CUDA_STAND_IN"), all), entries = split(list ? list : getenv("CUDA_STAND_IN"), chosen);
    for (int entry = 0; entry < entries; entry++)
        for (int gpu = 0; gpu < gpus; gpu++)
            if (chosen[entry][0] <= '9' ? atoi(chosen[entry]) == gpu : !strcmp(chosen[entry], all[gpu])) visible[count++] = all[gpu];
    return count ? OK : NO_DEVICE;
}

int cuDeviceGetCount(int *answer) { return *answer = count, has_started ? OK : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }

int cuDeviceGetUuid_v2(unsigned char *bytes, int device) {
    const char *text = visible[device] + strlen("GPU");
    for (int at = 0; at < 16; at++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", &bytes[at]);
    }
    return OK;
}

/* A CUDA runtime whose device memory is host memory. It runs no kernels: fakecuda.py does.

   As the real one does, it reads CUDA_VISIBLE_DEVICES once, fails after a fork, and refuses to wait
   for the device while a graph is captured. FAKE_GPUS names the machine's GPUs, as in "A100,T4".
   FAKE_FREE_BYTES names a file that holds the free memory of all processes, as an int64. What a
   process still has when it ends is lost. */

#include <cuda_runtime_api.h>
#include <fcntl.h>
#include <malloc.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_GPUS = 16, ALIGNMENT = 512 };
static const size_t MEMORY = 8L << 30;
static void *const GRAPH = (void *)16;

static int first_process, visible, capturing;
static char *names[MOST_GPUS]; /* of the visible GPUs */
static __thread int current;
static long last_handle = 4096;

static int split(const char *list, char **words) {
  int count = 0;
  char *rest = strdup(list), *word;
  while (count < MOST_GPUS && (word = strtok_r(rest, ",", &rest))) words[count++] = word;
  return count;
}

static cudaError_t initialise(void) {
  if (!first_process) {
    char *all[MOST_GPUS], *chosen[MOST_GPUS];
    const char *machine = getenv("FAKE_GPUS"), *mask = getenv("CUDA_VISIBLE_DEVICES");
    int installed = split(machine ? machine : "A100,A100", all);
    int wanted = mask ? split(mask, chosen) : installed;
    for (; visible < wanted; visible++) {
      int number = mask ? atoi(chosen[visible]) : visible;
      if (number < 0 || number >= installed) break;
      names[visible] = all[number];
    }
    first_process = getpid();
  }
  if (first_process != getpid()) return cudaErrorInitializationError;
  return visible ? cudaSuccess : cudaErrorNoDevice;
}

#define CALL(name, parameters, body)   \
  cudaError_t name parameters {        \
    cudaError_t error = initialise();  \
    if (error) return error;           \
    body;                              \
    return cudaSuccess;                \
  }
#define WAIT if (capturing) return cudaErrorStreamCaptureUnsupported
#define NEW_HANDLE (void *)(last_handle += 16)

/* Devices */

static void describe(struct cudaDeviceProp *properties, int device) {
  memset(properties, 0, sizeof *properties);
  strcpy(properties->name, names[device]);
  properties->major = strcmp(names[device], "T4") ? 9 : 7; /* a T4 has no TF32 */
  properties->minor = properties->major == 7 ? 5 : 0;
  properties->totalGlobalMem = MEMORY;
  properties->multiProcessorCount = 8;
  properties->warpSize = 32;
}

CALL(cudaGetDeviceCount, (int *count), *count = visible)
CALL(cudaGetDevice, (int *device), *device = current)
CALL(cudaSetDevice, (int device), if (device >= visible) return cudaErrorInvalidDevice;
     current = device)
CALL(cudaGetDeviceProperties, (struct cudaDeviceProp * to, int device), describe(to, device))
CALL(cudaDeviceCanAccessPeer, (int *can, int device, int peer), *can = 0)
CALL(cudaDeviceSynchronize, (void), WAIT)

/* Memory */

static void *allocate(size_t bytes) { return aligned_alloc(ALIGNMENT, bytes + ALIGNMENT); }

static int take(long bytes) {
  static long *unused;
  const char *path = getenv("FAKE_FREE_BYTES");
  if (!path) return 1;
  if (!unused) unused = mmap(0, 8, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
  if (__sync_sub_and_fetch(unused, bytes) >= 0) return 1;
  __sync_add_and_fetch(unused, bytes);
  return 0;
}

CALL(cudaMemGetInfo, (size_t * unused, size_t *total), *unused = *total = MEMORY)
CALL(cudaMalloc, (void **block, size_t bytes), *block = allocate(bytes);
     if (!take(malloc_usable_size(*block))) return (free(*block), cudaErrorMemoryAllocation))
CALL(cudaHostAlloc, (void **block, size_t bytes, unsigned flags), *block = allocate(bytes))
CALL(cudaFree, (void *block), take(-malloc_usable_size(block)); free(block))
CALL(cudaFreeHost, (void *block), free(block))
CALL(cudaMemcpy, (void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind), WAIT;
     memmove(to, from, bytes))
CALL(cudaMemcpyAsync,
     (void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t stream),
     memmove(to, from, bytes))
CALL(cudaPointerGetAttributes, (struct cudaPointerAttributes * to, const void *pointer),
     memset(to, 0, sizeof *to))

/* Streams and events. All work is done as it is asked for, so they order nothing. */

CALL(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest), *least = 0; *greatest = -1)
CALL(cudaStreamCreateWithPriority, (cudaStream_t * stream, unsigned flags, int priority),
     *stream = NEW_HANDLE)
CALL(cudaStreamSynchronize, (cudaStream_t stream), WAIT)
CALL(cudaStreamQuery, (cudaStream_t stream), )
CALL(cudaStreamWaitEvent, (cudaStream_t stream, cudaEvent_t event, unsigned flags), )
CALL(cudaEventCreateWithFlags, (cudaEvent_t * event, unsigned flags), *event = NEW_HANDLE)
CALL(cudaEventRecord, (cudaEvent_t event, cudaStream_t stream), )
CALL(cudaEventRecordWithFlags, (cudaEvent_t event, cudaStream_t stream, unsigned flags), )
CALL(cudaEventQuery, (cudaEvent_t event), )
CALL(cudaEventSynchronize, (cudaEvent_t event), )
CALL(cudaEventElapsedTime, (float *time, cudaEvent_t start, cudaEvent_t end), *time = 1)
CALL(cudaEventCreate, (cudaEvent_t * event), *event = NEW_HANDLE)
CALL(cudaEventDestroy, (cudaEvent_t event), )

/* Graphs. Unlike on a GPU, the capture computes and a replay does not. */

CALL(cudaThreadExchangeStreamCaptureMode, (enum cudaStreamCaptureMode * mode), )
CALL(cudaStreamIsCapturing, (cudaStream_t stream, enum cudaStreamCaptureStatus *status),
     *status = capturing)
CALL(cudaStreamBeginCapture, (cudaStream_t stream, enum cudaStreamCaptureMode mode), capturing = 1)
CALL(cudaStreamEndCapture, (cudaStream_t stream, cudaGraph_t *graph), capturing = 0; *graph = GRAPH)
CALL(cudaStreamGetCaptureInfo,
     (cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
      cudaGraph_t *graph, const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
      size_t *count),
     *status = capturing; if (id) *id = 1; if (graph) *graph = GRAPH)
CALL(cudaGraphGetNodes, (cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count), *count = 1)
CALL(cudaGraphInstantiateWithFlags,
     (cudaGraphExec_t * runnable, cudaGraph_t graph, unsigned long long flags), *runnable = GRAPH)
CALL(cudaGraphLaunch, (cudaGraphExec_t runnable, cudaStream_t stream), )
CALL(cudaGraphDestroy, (cudaGraph_t graph), )
CALL(cudaGraphExecDestroy, (cudaGraphExec_t runnable), )

/* The driver, of which torch asks only whether a device has a context. */

cudaError_t cudaGetLastError(void) { return cudaSuccess; }

cudaError_t cudaDriverGetVersion(int *version) {
  *version = 13000;
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *active = 1;
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *missing) {
  *function = cuDevicePrimaryCtxGetState;
  if (missing) *missing = strcmp(name, "cuDevicePrimaryCtxGetState") != 0;
  return cudaSuccess;
}

/* For the tests: whether this process has begun to use CUDA. */
int fake_is_open(void) { return first_process != 0; }

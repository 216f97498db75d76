/* The two functions that onnxruntime looks for in a plugin. All the work is done in Python. */

#include <stddef.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

typedef size_t Count;
typedef struct { void *(*create_status)(int code, const char *message); } Api;
typedef struct { const Api *(*get_api)(unsigned version); } ApiBase;

EXPORT void *(*mortise_create_factories)(const char *, const ApiBase *, void **, Count, Count *);

EXPORT void *CreateEpFactories(const char *name, const ApiBase *base, const void *logger,
                               void **factories, Count room, Count *count) {
    (void)logger;
    if (!mortise_create_factories) {
        return base->get_api(1)->create_status(
            1, "call mortise.adapters.plugin.get_library_path() in this process first");
    }
    return mortise_create_factories(name, base, factories, room, count);
}

/* It may be called after Python has ended, so factories are never freed. */
EXPORT void *ReleaseEpFactory(void *factory) {
    (void)factory;
    return 0;
}

/* The library is built as an extension module, of which Windows' linker demands this function. */
EXPORT void *PyInit__entry(void) { return 0; }

/* Preloaded into a broker, so that files in the folder $SURROUNDINGS govern its syncs and names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static char *place(char *path, const char *name) {
    snprintf(path, PATH_MAX, "%s/%s", getenv("SURROUNDINGS"), name);
    return path;
}

/* Adds the file's path to `syncs`, and waits for as long as `stall` exists. */
static void before_sync(int file) {
    char path[PATH_MAX], link[64], synced[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", file);
    int length = readlink(link, synced, sizeof synced);
    FILE *syncs = fopen(place(path, "syncs"), "a");
    /* A test's folder is removed just before its brokers are ended. */
    if (syncs) {
        fprintf(syncs, "%.*s\n", length, synced);
        fclose(syncs);
    }
    while (access(place(path, "stall"), F_OK) == 0)
        usleep(10000);
}

int fsync(int file) {
    before_sync(file);
    return ((typeof(&fsync))dlsym(RTLD_NEXT, "fsync"))(file);
}

int fdatasync(int file) {
    before_sync(file);
    return ((typeof(&fdatasync))dlsym(RTLD_NEXT, "fdatasync"))(file);
}

/* A name that ends in `.test` is a link to its address, and is never looked up elsewhere. */
int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    char path[PATH_MAX], address[64] = "";
    if (name && strstr(name, ".test")) {
        if (readlink(place(path, name), address, sizeof address - 1) < 0)
            return EAI_NONAME;
        name = address;
    }
    return ((typeof(&getaddrinfo))dlsym(RTLD_NEXT, "getaddrinfo"))(name, service, hints, found);
}

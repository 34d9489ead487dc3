// Preloaded into the sidecar, to give it a disk that fails and a clock that jumps.
//
// A sync under MACHINE_DATA copies the file, or a folder's names, to MACHINE_SYNCED. That folder is
// therefore all that a power loss must spare. The file MACHINE_CONTROL holds the struct below.

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum { PATH_LEN = 1024 };

static volatile struct {
  int64_t is_full, syncs_fail, syncs_late, clock_offset;
} *control;
static const char *data, *synced;
// Threads can sync the same folder at once, and would then share its staged copy.
static pthread_mutex_t saving = PTHREAD_MUTEX_INITIALIZER;
static int (*real_clock)(clockid_t, struct timespec *);

__attribute__((constructor)) static void begin(void) {
  real_clock = dlsym(RTLD_NEXT, "clock_gettime");
  data = getenv("MACHINE_DATA");
  synced = getenv("MACHINE_SYNCED");
  control = mmap(NULL, sizeof *control, PROT_READ, MAP_SHARED, open(getenv("MACHINE_CONTROL"), O_RDONLY), 0);
}

static void must(int holds) {
  if (!holds) {
    perror("machine.c");
    abort();
  }
}

static int is_data(int fd, char *path) {
  char link[32];
  snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
  ssize_t len = readlink(link, path, PATH_LEN - 1);
  path[len < 0 ? 0 : len] = 0;
  return strncmp(path, data, strlen(data)) == 0;
}

static void name_copy(char *copy, const char *path, const char *suffix) {
  must(snprintf(copy, PATH_LEN, "%s%s%s", synced, strrchr(path, '/'), suffix) < PATH_LEN);
}

static void save(const char *path) {
  char staged[PATH_LEN], late[PATH_LEN], copy[PATH_LEN];
  name_copy(staged, path, ".staged");
  name_copy(late, path, ".late");
  name_copy(copy, path, "");
  pthread_mutex_lock(&saving);
  int to = open(staged, O_WRONLY | O_CREAT | O_TRUNC, 0600), from = open(path, O_RDONLY);
  DIR *dir = opendir(path);
  for (struct dirent *entry; dir && (entry = readdir(dir));) dprintf(to, "%s\n", entry->d_name);
  while (!dir && sendfile(to, from, NULL, 1 << 30) > 0) continue;
  if (dir) closedir(dir);
  close(from);
  close(to);
  // Exchanging names spares the real disk the flush that replacing a file would cost.
  int is_late = control->syncs_late && strstr(path, ".frames");
  if (is_late) rename(late, copy);
  const char *target = is_late ? late : copy;
  must(renameat2(AT_FDCWD, staged, AT_FDCWD, target, RENAME_EXCHANGE) == 0 || rename(staged, target) == 0);
  unlink(staged);
  pthread_mutex_unlock(&saving);
}

// Linux may drop the pages that it failed to write, and a later sync does not bring them back.
static void revert(const char *path) {
  char copy[PATH_LEN];
  name_copy(copy, path, "");
  int to = open(path, O_WRONLY), from = open(copy, O_RDONLY);
  struct stat now;
  if (fstat(to, &now) == 0) {
    ssize_t kept = sendfile(to, from, NULL, (size_t)now.st_size);
    must(ftruncate(to, kept < 0 ? 0 : kept) == 0 && ftruncate(to, now.st_size) == 0);
  }
  close(from);
  close(to);
}

int fsync(int fd) {
  char path[PATH_LEN];
  if (!is_data(fd, path)) return 0;
  if (!control->syncs_fail) return save(path), 0;
  revert(path);
  return errno = EIO, -1;
}

int fdatasync(int fd) { return fsync(fd); }

// The record of a file's synced bytes follows the file to its new name.
int rename(const char *from, const char *to) {
  if (strncmp(to, data, strlen(data)) == 0) {
    char copy[PATH_LEN], new_copy[PATH_LEN];
    name_copy(copy, from, "");
    name_copy(new_copy, to, "");
    if (renameat(AT_FDCWD, copy, AT_FDCWD, new_copy) != 0) unlink(new_copy);
  }
  return renameat(AT_FDCWD, from, AT_FDCWD, to);
}

// A full disk still takes what fits into the blocks that a file has.
ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t offset) {
  char path[PATH_LEN];
  if (control->is_full && is_data(fd, path)) {
    off64_t room = ((lseek64(fd, offset, SEEK_HOLE) + 4095) & ~4095) - offset;
    if (room <= 0) return errno = ENOSPC, -1;
    if ((size_t)room < len) len = (size_t)room;
  }
  return syscall(SYS_pwrite64, fd, bytes, len, offset);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
  int result = real_clock(clock, time);
  if (clock == CLOCK_REALTIME) time->tv_sec += control->clock_offset;
  return result;
}

/* Files that have no name, so that nothing of them outlives the process, however it ends. */
#ifndef RUNTIME_PROGRAMS_COMMON_UNNAMED_FILE_H
#define RUNTIME_PROGRAMS_COMMON_UNNAMED_FILE_H

#include <limits.h>
#include <stdbool.h>

/* Makes the folder and its parents, for their owner alone. Returns a descriptor of it, or -1 with errno set.
 */
int private_folder_open(const char *path);
/* Opens the folder of the unnamed files likewise, and stores its path. It is in the user's cache, because
 * /tmp is often memory. */
int unnamed_files_folder(char path[PATH_MAX]);
/* Returns a descriptor for reading and writing, or -1 with errno set. */
int unnamed_file_create(void);

#endif

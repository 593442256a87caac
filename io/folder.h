/* Where a model's files lie: a folder on this machine, or a repository that is read remotely. */
#ifndef IO_FOLDER_H
#define IO_FOLDER_H

#include "io/file.h"

typedef struct Folder Folder;

/* An implementation embeds this as its first member. Its files may outlive it. */
struct Folder {
    const char *path; /* for messages */
    Status (*open_file)(Folder *folder, const char *name, File **file);
    void (*close)(Folder *folder);
};

Status folder_open_local(const char *path, Folder **folder);
/* Returns STATUS_NOT_FOUND if there is no such file. A name that leads out of the folder is refused. */
Status folder_open_file(Folder *folder, const char *name, File **file);
void folder_close(Folder *folder);

/* Whether a name taken from a file or a server is relative and has no ".." in its path. */
bool name_stays_inside(const char *name);

#endif

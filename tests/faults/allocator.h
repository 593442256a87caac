/* Takes the place of malloc and mmap in the whole process, to refuse one request and count what is held. */
#ifndef TESTS_FAULTS_ALLOCATOR_H
#define TESTS_FAULTS_ALLOCATOR_H

/* Starts counting requests again. The one with this number fails; none does for 0. */
void allocator_refuse(long number);
/* Between these two, all requests but the first are granted and not counted. */
void allocator_count_only_next(void);
void allocator_count_all(void);
long allocator_requests(void);
/* Blocks, mapped pages and file descriptors. */
long allocator_held(void);

#endif

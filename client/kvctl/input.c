#include "client/kvctl/input.h"

#include <stdlib.h>
#include <strings.h>

#include "proto/base/bytes.h"

enum { FIRST_CAPACITY = 64 << 10 };

enum status input_read(struct input *input, size_t most, struct error *err)
{
    input->size = 0;
    while (input->size < most && !feof(input->file)) {
        if (input->size == input->capacity) {
            size_t capacity = MAX(MIN(2 * input->capacity, most), FIRST_CAPACITY);
            uint8_t *data = realloc(input->data, capacity);

            if (!data)
                return FAIL(err, STATUS_NO_MEMORY, "out of memory after %zu bytes of the input",
                            input->size);
            input->data = data;
            input->capacity = capacity;
        }
        input->size += fread(input->data + input->size, 1, MIN(input->capacity, most) - input->size,
                             input->file);
        if (ferror(input->file))
            return FAIL(err, STATUS_SYSTEM, "cannot read standard input: %m");
    }
    return STATUS_OK;
}

void input_release(struct input *input)
{
    free(input->data);
    *input = (struct input){.file = input->file};
}

bool input_says_yes(FILE *file)
{
    char answer[16];

    return fgets(answer, sizeof answer, file) &&
           (strcasecmp(answer, "y\n") == 0 || strcasecmp(answer, "yes\n") == 0);
}

#include "daemon/base/assert.h"

#include <stdlib.h>

#include "daemon/base/log.h"

void assert_failed(const char *file, int line, const char *condition)
{
    log_error("stopping on a fault in kvd itself: %s does not hold at %s:%d; please report this",
              condition, file, line);
    abort();
}

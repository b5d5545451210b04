#include "cpu/kernels/table.h"

#include "cpu/targets/generic.h"

#ifdef DILCONV_TARGET
#include "cpu/kernels/fill_table.h"
#endif

#include "cpu/targets/end.h"

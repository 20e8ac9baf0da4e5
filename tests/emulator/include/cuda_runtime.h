// Stands in for CUDA's header of this name, so that g++ compiles kernels and their launches.
#pragma once

#include "emulator/atomics.h"
#include "emulator/collectives.h"
#include "emulator/host_api.h"
#include "emulator/language.h"
#include "emulator/math.h"
#include "emulator/vectors.h"

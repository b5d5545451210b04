# Tests of the kernels that need no torch. Each NAME_test.cpp is written over harness.h and linked
# against every back end that has its kernels:
#
#   make cpu        the CPU kernels, under AddressSanitizer and UBSan
#   make threads    the convolutions on up to 64 threads, under those and under ThreadSanitizer
#   make fuzz       damaged files through the C library, under the sanitizers: ARGS="SEED CASES"
#   make arm        the same for aarch64, under qemu-user
#   make emulated   the CUDA kernels on the host emulator, under the sanitizers
#   make gpu        the CUDA kernels on a GPU
#   make faults     shows that the emulator catches faults planted in the kernels
#   make compile    every .cu file for sm_80 and sm_90, failing on register spills
#   make check      all that needs no GPU, with the first FEW_CASES cases of the slowest programs
#
# `make cpu-conv ARGS="..."` runs one program. NAME_test.cu programs hold kernels of their own, and
# run only emulated or on a GPU. `make python-library` is for `tests/gpu-check --rehearse`.

MAKEFLAGS += --no-builtin-rules
CSRC := ../../csrc
BUILD ?= ../../build/native
ARM_CXX ?= aarch64-linux-gnu-g++
NVCC ?= nvcc
GPU_ARCH ?= native
PYTHON ?= python3
FEW_CASES ?= 168

TESTS := $(patsubst %_test.cpp,%,$(wildcard *_test.cpp))
CUDA_TESTS := $(filter-out steps,$(TESTS)) $(patsubst %_test.cu,%,$(wildcard *_test.cu))
SUPPORT := checker geometries reference tensor
CPU_SOURCES := $(shell cd $(CSRC) && find cpu -name '*.cpp')
# No NAME_test.cpp runs the stream's kernels.
TESTED := $(filter-out cpu/stream/%,$(CPU_SOURCES))
CUDA_SOURCES := $(shell cd $(CSRC) && find cuda -name '*.cu' -o -path 'cuda/*.cpp')
vpath %.cpp $(CSRC)
vpath %.cu $(CSRC)

INCLUDES := -I. -I$(CSRC)
HOST = -std=c++20 -ffp-contract=off -Wall -Wextra -Werror -Wno-psabi -pthread -MMD -MP $(INCLUDES) \
       $(PRECOMPILED)
# AddressSanitizer already stops a wild access, which is all that UBSan's checks of every pointer
# would add, at twice the compile time.
SANITIZE := -g1 -fsanitize=address,undefined -fno-sanitize-recover=all \
            -fno-sanitize=null,pointer-overflow,object-size,vptr
EMULATE := -Iemulator $(HOST) -DDILCONV_TEST_CUDA -fno-strict-aliasing -x c++
DEVICE := -std=c++20 --expt-relaxed-constexpr -Werror all-warnings -MMD -MP $(INCLUDES) \
          -DDILCONV_TEST_CUDA

objects = $(patsubst %,$(BUILD)/$1/%.o,$(basename $2))
# The sources in $2 that are compiled for the instruction sets $1, and the convolutions' among them.
of_targets = $(filter $(foreach target,$1,%/$(target).cpp),$2)
conv_kernels = $(filter cpu/conv/%,$(call of_targets,$1,$(TESTED)))
DRIVERS := $(filter-out $(call of_targets,generic avx2 avx512 neon,$(CPU_SOURCES)),$(CPU_SOURCES))
RUNTIME := $(call objects,runtime,$(wildcard emulator/*.cpp))
# The code under test is linked first, so that its sanitized copy of an inline function is kept.
PLAIN := $(call objects,plain,$(SUPPORT) harness_host)
CPU := $(call objects,cpu,$(TESTED) configurations) $(PLAIN)
EMULATED := $(call objects,emulated,$(CUDA_SOURCES) configurations) $(PLAIN) $(RUNTIME)

.PHONY: check cpu threads fuzz arm emulated gpu faults python-library compile clean
.SECONDARY:
.DELETE_ON_ERROR:

check: ARM_ARGS = $(FEW_CASES)
check: conv_ARGS = $(FEW_CASES)
check: emulated cpu threads fuzz arm compile faults
cpu: $(TESTS:%=cpu-%)
arm: $(TESTS:%=arm-%) $(call objects,arm,$(call of_targets,neon,$(CPU_SOURCES)))
emulated: $(CUDA_TESTS:%=emulated-%)
gpu: $(CUDA_TESTS:%=gpu-%)

cpu-%: $(BUILD)/cpu/%_test
	$< $(or $(ARGS),$($*_ARGS))
arm-%: $(BUILD)/arm/%_test
	qemu-aarch64 -cpu max $< $(or $(ARGS),$(ARM_ARGS))
emulated-%: $(BUILD)/emulated/%_test
	$< $(ARGS)
gpu-%: $(BUILD)/gpu/%_test
	$< $(ARGS)

$(BUILD)/cpu/%_test: $(CPU) $(BUILD)/cpu/%_test.o
	$(CXX) $(SANITIZE) -pthread $^ -o $@
# `make cpu` tests the portable kernels, so aarch64 runs only NEON's.
ARM := $(filter-out $(call conv_kernels,generic) $(call of_targets,avx2 avx512,$(TESTED)),$(TESTED))
$(BUILD)/arm/configurations.o: HOST += -DDILCONV_TEST_WITHOUT_GENERIC
$(BUILD)/arm/%_test: $(call objects,arm,%_test $(SUPPORT) configurations harness_host $(ARM) without_generic)
	$(ARM_CXX) -static -pthread $^ -o $@
$(BUILD)/emulated/%_test: $(EMULATED) $(BUILD)/emulated/%_test.o
	$(CXX) $(SANITIZE) -pthread $^ -o $@
GPU := $(call objects,gpu,$(SUPPORT) harness_gpu)
$(BUILD)/gpu/%_test: $(GPU) $(call objects,gpu,%_test configurations $(CUDA_SOURCES))
	$(NVCC) -arch=$(GPU_ARCH) $^ -o $@
# The primitives need no kernel, and so do not wait for them to compile.
$(BUILD)/gpu/primitives_test: $(GPU) $(BUILD)/gpu/primitives_test.o
	$(NVCC) -arch=$(GPU_ARCH) $^ -o $@

# Compiling takes far longer than running, so each file gets no more flags than it needs. Vector
# kernels move their data by memcpy, so no access of theirs can be misaligned, and they compile far
# faster with their checks as calls. Those for AVX-512 need only link on a processor that lacks it.
CHECKED = $(SANITIZE) -Og
kernels = $(call objects,cpu,$(call of_targets,$1,$(CPU_SOURCES)))
$(call kernels,generic avx2 avx512 neon): \
  CHECKED = $(SANITIZE) -O1 -fno-sanitize=alignment -fno-sanitize-address-use-after-scope \
            --param asan-instrumentation-with-call-threshold=0
ifeq ($(shell grep -s -m1 -o avx512f /proc/cpuinfo),)
$(call kernels,avx512): CHECKED = -O0
endif
$(call objects,cpu,$(TESTS:=_test)) $(call objects,emulated,$(TESTS:=_test)): CHECKED = -g1 -O1

# Makes the objects $2 of the build $1 start from standard.h, precompiled by the command $3.
define precompile
$(call objects,$1,$2): $(BUILD)/$1/standard.h.gch
$(call objects,$1,$2): private PRECOMPILED = -include $(BUILD)/$1/standard.h
$(BUILD)/$1/standard.h.gch: standard.h
	@mkdir -p $$(@D)
	cp $$< $$(@D)
	$3 -std=c++20 -pthread -x c++-header $$(@D)/$$< -o $$@
endef
$(eval $(call precompile,cpu,$(DRIVERS),$(CXX) $$(SANITIZE) -Og))
$(eval $(call precompile,emulated,$(CUDA_SOURCES),$(CXX) $$(SANITIZE) -Og))
$(eval $(call precompile,raced,$(DRIVERS),$(CXX) -g1 -fsanitize=thread -Og))
$(eval $(call precompile,arm,$(DRIVERS),$(ARM_CXX) -O1))

$(BUILD)/cpu/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(HOST) $(CHECKED) -c $< -o $@
$(BUILD)/plain/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(HOST) -g1 -O1 -c $< -o $@
$(BUILD)/arm/%.o: %.cpp
	@mkdir -p $(@D)
	$(ARM_CXX) $(HOST) -O1 -c $< -o $@
$(BUILD)/arm/without_%.o: left_out.cpp
	@mkdir -p $(@D)
	$(ARM_CXX) $(HOST) -DDILCONV_LEFT_OUT=$* -c $< -o $@
$(BUILD)/plain/without_%.o: left_out.cpp
	@mkdir -p $(@D)
	$(CXX) $(HOST) -DDILCONV_LEFT_OUT=$* -c $< -o $@
$(BUILD)/runtime/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(HOST) -O2 -fPIC -fcf-protection=none -c $< -o $@

# every_thread.cpp takes the place of the configurations, and wraps the task runner. Races are in
# the drivers, so ThreadSanitizer gets only the portable kernels. It needs fixed addresses.
THREAD_CASES ?= 24
THREADED := every_thread $(filter-out %/threads.cpp,$(TESTED))
RACED := $(filter-out cpu/window/% cpu/steps/% $(call conv_kernels,avx2 avx512 neon),$(THREADED))
threads: $(BUILD)/cpu/every_thread $(BUILD)/raced/every_thread
	$(foreach program,$^,setarch -R $(program) $(or $(ARGS),$(THREAD_CASES)) &&) true
$(BUILD)/cpu/every_thread: $(call objects,cpu,$(THREADED) conv_test) $(PLAIN)
	$(CXX) $(SANITIZE) -pthread $^ -o $@
$(BUILD)/raced/every_thread: $(call objects,raced,$(RACED)) $(BUILD)/cpu/conv_test.o $(PLAIN) \
    $(call objects,plain,cpu/steps/targets/generic without_avx2 without_avx512 without_neon)
	$(CXX) -fsanitize=thread -pthread $^ -o $@
$(BUILD)/raced/%.o: %.cpp
	@mkdir -p $(@D)
	$(CXX) $(HOST) -g1 -fsanitize=thread $(if $(filter %/generic,$*),-O1,-Og) -c $< -o $@

# The C library, on the kernels that `make cpu` compiles.
ENGINE_SOURCES := $(shell cd $(CSRC) && find core engine library -name '*.cpp')
vpath fuzz.cpp ../runtime
fuzz: $(BUILD)/cpu/fuzz_files
	$< $(or $(ARGS),0 3000) $(sort $(wildcard ../runtime/format*/*.dilconv))
$(BUILD)/cpu/fuzz_files: $(call objects,cpu,$(CPU_SOURCES) $(ENGINE_SOURCES) fuzz)
	$(CXX) $(SANITIZE) -pthread $^ -o $@
$(call objects,cpu,$(ENGINE_SOURCES) fuzz): CHECKED = $(SANITIZE) -O0 -D_GLIBCXX_ASSERTIONS

define cuda_rules
$(BUILD)/emulated/%.o: %.$1
	@mkdir -p $$(@D)
	$(CXX) $(EMULATE) $$(PRECOMPILED) $$(CHECKED) -c $$< -o $$@
$(BUILD)/python/%.o: %.$1
	@mkdir -p $$(@D)
	$(CXX) $(EMULATE) -O1 -fPIC -fvisibility=hidden $$(TORCH_FLAGS) -c $$< -o $$@
$(BUILD)/gpu/%.o: %.$1
	@mkdir -p $$(@D)
	$(NVCC) $(DEVICE) -O2 -lineinfo -arch=$(GPU_ARCH) -c $$< -o $$@
endef
$(foreach suffix,cpp cu,$(eval $(call cuda_rules,$(suffix))))

# It links against the package's own library, which must be built in place first.
PACKAGE := $(abspath ../../dilconv)
python-library: $(BUILD)/python/libemulated.so
$(BUILD)/python/emulator/%.o: TORCH_FLAGS = -DTORCH_TARGET_VERSION=0x020a000000000000 \
  -isystem $(shell $(PYTHON) -c 'import torch; print(torch.__path__[0])')/include
$(BUILD)/python/libemulated.so: $(call objects,python,emulator/python/library $(CUDA_SOURCES)) $(RUNTIME)
	$(CXX) -shared $^ $(PACKAGE)/libdilconv.so -Wl,-rpath,$(PACKAGE) -o $@

# Each fault is a source file, a sed edit of it, and a pattern that the failure must print.
FAULTS := barrier overrun
barrier.source := cuda/conv/packing
barrier.edit := /slot = values/{n;/sync_block/d}
barrier.symptom := FAILED seed
overrun.source := cuda/conv/direct
overrun.edit := s/cell < axis.input/cell <= axis.input/
overrun.symptom := heap-buffer-overflow

faults: $(FAULTS:%=fault-%)
fault-%: $(BUILD)/faults/%.o $(EMULATED) $(BUILD)/emulated/conv_test.o
	$(CXX) $(SANITIZE) -pthread $(filter-out %/$($*.source).o,$^) -o $(BUILD)/faults/$*
	! $(BUILD)/faults/$* 100 > $(BUILD)/faults/$*.log 2>&1
	grep --max-count=1 '$($*.symptom)' $(BUILD)/faults/$*.log
.SECONDEXPANSION:
$(FAULTS:%=$(BUILD)/faults/%.o): $(BUILD)/faults/%.o: $(CSRC)/$$($$*.source).cu Makefile
	@mkdir -p $(@D)
	sed '$($*.edit)' $< > $(@:.o=.cu)
	$(CXX) $(EMULATE) $(SANITIZE) -Og -c $(@:.o=.cu) -o $@

# The PTX is the same for both, so the front end runs once.
compile: $(patsubst %.cu,$(BUILD)/compile/%.fatbin,$(filter %.cu,$(CUDA_SOURCES)))
$(BUILD)/compile/%.fatbin: %.cu
	@mkdir -p $(@D)
	$(NVCC) $(DEVICE) -Xptxas --warn-on-spills,--warning-as-error \
	  -arch=compute_80 -code=sm_80,sm_90 -fatbin $< -o $@

clean:
	rm -rf $(BUILD)

-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)

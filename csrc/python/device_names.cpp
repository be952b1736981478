// Every device name that PyTorch is given goes through one function of libc10, the constructor of c10::Device from a
// string. This file points the other libraries' imports of it at a replacement. Wrapping the Python functions instead
// would miss some, slow down the rest, and hide them from Dynamo and TorchScript.
#include "python/device_names.h"

#include <Python.h>
#include <c10/core/Device.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <span>
#include <string_view>

#include "aten/device_indices.h"
#include "aten/storage.h"

namespace singa {
namespace {

constexpr std::string_view kConstructor = "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

// The process group and the GPU engine's kernels work with real CUDA tensors, and so does Triton.
bool caller_means_cuda() {
  PyObject* const globals = Py_IsInitialized() && PyGILState_Check() ? PyEval_GetGlobals() : nullptr;
  PyObject* const name = globals ? PyDict_GetItemString(globals, "__name__") : nullptr;
  const char* const text = name && PyUnicode_Check(name) ? PyUnicode_AsUTF8(name) : nullptr;
  const std::string_view module = text ? text : "", package = module.substr(0, module.find('.'));
  return package == "torch_singa_distributed" || package == "torch_singa_triton" || package == "triton";
}

void construct_device(c10::Device* device, const std::string& name) {
  new (device) c10::Device(name);
  if (!device->is_cuda() || caller_means_cuda()) return;
  const bool is_other_name = aten::accepts_any_index && device->index() >= aten::device_count();
  *device = c10::Device(aten::the_device.type(), is_other_name ? aten::the_device.index() : device->index());
}

// Rewrites the library's entries for the constructor in its global offset table, and counts them.
int redirect_imports(dl_phdr_info* library, size_t, void* count) {
  const std::string_view path = library->dlpi_name;
  if (!path.ends_with("/libtorch_python.so") && !path.ends_with("/libtorch_cpu.so")) return 0;
  const uintptr_t base = library->dlpi_addr, page_bytes = sysconf(_SC_PAGESIZE);
  uintptr_t tags[DT_JMPREL + 1] = {};
  for (const Elf64_Phdr& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type != PT_DYNAMIC) continue;
    for (auto* entry = reinterpret_cast<const Elf64_Dyn*>(base + segment.p_vaddr); entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag <= DT_JMPREL) tags[entry->d_tag] = entry->d_un.d_val;
    }
  }
  // glibc has added the base to these addresses, and musl has not.
  const auto address = [&](int tag) { return tags[tag] < base ? base + tags[tag] : tags[tag]; };
  const auto* const symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* const names = reinterpret_cast<const char*>(address(DT_STRTAB));
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    const auto* const first = reinterpret_cast<const Elf64_Rela*>(address(table));
    for (const Elf64_Rela& relocation : std::span(first, tags[bytes] / sizeof(Elf64_Rela))) {
      const size_t symbol = ELF64_R_SYM(relocation.r_info);
      if (symbol == 0 || names + symbols[symbol].st_name != kConstructor) continue;
      const uintptr_t entry = base + relocation.r_offset;
      if (mprotect(reinterpret_cast<void*>(entry & -page_bytes), page_bytes, PROT_READ | PROT_WRITE) != 0) continue;
      *reinterpret_cast<decltype(&construct_device)*>(entry) = construct_device;
      *static_cast<int*>(count) += path.ends_with("/libtorch_python.so");
    }
  }
  return 0;
}

}  // namespace

void read_cuda_as_singa() {
  int count = 0;
  dl_iterate_phdr(redirect_imports, &count);
  TORCH_CHECK(count > 0, "this build of PyTorch cannot be made to read \"cuda\" as singa. Name the device \"singa\" in",
              " the script, and import torch_singa there.");
}

}  // namespace singa

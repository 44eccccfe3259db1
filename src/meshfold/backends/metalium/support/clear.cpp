// Writes zeros to every page of a tensor. The cores take pages in turn.
#include "api/dataflow/dataflow_api.h"

void kernel_main() {
    const auto argument = get_common_arg_val<uint32_t>;
    const uint32_t pages = argument(1), page_bytes = argument(2), columns = argument(3), rows = argument(4);
    const auto tensor = TensorAccessor(TensorAccessorArgs<0>(), argument(0), argument(5));
    for (uint32_t page = get_absolute_logical_y() * columns + get_absolute_logical_x(); page < pages; page += columns * rows) {
        for (uint32_t done = 0; done < page_bytes; done += MEM_ZEROS_SIZE) {
            const uint32_t size = page_bytes - done < MEM_ZEROS_SIZE ? page_bytes - done : MEM_ZEROS_SIZE;
            noc_async_write(MEM_ZEROS_BASE, tensor.get_noc_addr(page) + done, size);
        }
    }
    noc_async_write_barrier();
}

#include "gemm/tensor_maps.h"

#include <bit>

#include "gemm/layouts/addresses.h"
#include "runtime/context.h"

namespace qops {
namespace {

auto encode_function() {
  static const auto function = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  return function;
}

struct Axis {
  int size, box;
  int64_t stride = 0;  // in bytes; the first axis has none
};

// Returns the bytes in a box.
int encode(CUtensorMap& map, const void* data, unsigned element_bytes, std::array<Axis, 3> axes,
           CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_NONE) {
  constexpr CUtensorMapDataType kTypes[] = {CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                            CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  cuuint64_t sizes[3], strides[3];
  cuuint32_t box[3], steps[3] = {1, 1, 1};
  for (int i = 0; i < 3; ++i) sizes[i] = axes[i].size, strides[i] = axes[i].stride, box[i] = axes[i].box;
  const CUresult result =
      encode_function()(&map, kTypes[std::countr_zero(element_bytes)], 3, const_cast<void*>(data), sizes,
                        strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
                        CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("qops: cuTensorMapEncodeTiled returned " + std::to_string(result));
  return element_bytes * box[0] * box[1] * box[2];
}

int encode_table(CUtensorMap& map, Table table, const Gemm& g, Tile tile, int stacked) {
  if (!table.data) return 0;
  const int bytes = size_of(table.type), groups = std::max(tile.inputs() >> g.group_shift, 1);
  const int shift = entry_shift(info(g.format), table), columns = g.padded_n() >> shift;
  const int64_t row = int64_t{columns} * bytes;
  return encode(map, table.data, bytes,
                {{{columns, tile.channels() / tile.panels() >> shift},
                  {g.groups, groups, row},
                  {stacked, 1, row * g.groups}}});
}

// Returns the bytes in a panel.
int encode_part(PartMaps& maps, const Gemm& g, Tile tile, const Plan& plan, int experts) {
  const int stacked = std::max(experts, 1), tokens = experts ? tile.grain() : plan.tokens;
  if (!plan.reduces && g.out.y) {
    const int64_t row = int64_t{g.n} * 2;
    encode(maps.y, g.out.y, 2, {{{g.n, kTileChannels}, {g.m, tokens, row}, {1, 1, row}}},
           CU_TENSOR_MAP_SWIZZLE_128B);
  }
  // A box is at most 256 elements wide, so a slab is described in the widest element there is.
  const FormatInfo f = info(g.format);
  const int inputs = slab_inputs(f);
  const int code_bytes = encode(
      maps.codes, g.codes, 8,
      {{{slab_bytes(f) / 8, slab_bytes(f) / 8},
        {g.k / inputs, tile.inputs() / inputs, code_offset(f, g, 0, inputs)},
        {stacked * g.tiles(), tile.channels() / tile.panels() / kTileChannels, code_offset(f, g, 1, 0)}}});
  return code_bytes + encode_table(maps.scales, g.scales, g, tile, stacked) +
         encode_table(maps.zeros, g.zeros, g, tile, stacked);
}

}  // namespace

TensorMaps make_tensor_maps(const Gemms& all, const Plan& plan, int experts) {
  const Gemm& g = all.parts[0];
  const Tile tile = tile_for(Loop::kWgmma, g.format, plan.tile);
  const int row_inputs = kRowBytes / info(g.format).x_bytes;
  TensorMaps maps{};
  // The box has only as many tokens as there are: TMA takes far longer to fill a row with zeros than to copy
  // one.
  const int x_bytes =
      encode(maps.x, g.x, 1,
             {{{kRowBytes, kRowBytes},
               {g.m, experts ? tile.grain() : plan.tokens, g.x_stride},
               {ceil_div(g.k, row_inputs), experts ? 1 : tile.inputs() / row_inputs, kRowBytes}}},
             CU_TENSOR_MAP_SWIZZLE_128B);
  for (int part = 0; part < all.count; ++part) {
    const int panel_bytes = encode_part(maps.parts[part], all.parts[part], tile, plan, experts);
    maps.stage_bytes = (experts ? 0 : x_bytes) + tile.panels() * panel_bytes;
  }
  return maps;
}

}  // namespace qops

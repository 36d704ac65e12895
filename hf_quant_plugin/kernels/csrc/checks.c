/* The checks of a Linear and of the column loop. Each size is compared with the bytes behind it before a kernel
 * reads any. */
#include "checks.h"

static bool is_absent(hfq_buffer buffer) { return !buffer.data && buffer.size == 0; }

/* Tells the packing of `lines` lines of `count` fields from their `size` in bytes. Returns the whole fields in a
 * word, 0 if fields straddle words, or -1 if the size fits neither packing. */
static i64 fields_per_word(i64 size, i64 lines, i64 count, i64 bits) {
    if (size == lines * 4 * ceil_div(count * bits, 32)) return 32 % bits ? 0 : 32 / bits;
    return size == lines * 4 * ceil_div(count, 32 / bits) ? 32 / bits : -1;
}

static const char *check_weight(hfq_layer *l) {
    i64 type = l->weight.type;
    if (!l->weight.data || !is_constant(type, TYPE_COUNT) || !TYPE_TRAITS[type].holds_weights)
        return "unknown weight type";
    l->row_bytes = l->weight.size / l->rows;
    if (type == PACKED) {
        l->weight_fields = fields_per_word(l->weight.size, l->rows, l->columns, l->bits);
        if (l->weight_fields >= 0) return NULL;
    } else if (type == FP4 ? l->columns % 2 == 0 && l->weight.size == l->rows * l->columns / 2
                           : l->weight.size == l->rows * l->columns * type_size(type)) {
        return NULL;
    }
    return "the weight's size does not match the layer's shape";
}

/* Whether a scale or an offset has a value for each group: a float, or a field under a float for each block. */
static bool covers_groups(const hfq_layer *l, hfq_buffer groups, hfq_buffer blocks) {
    if (!l->block_scale.data) return holds_floats(groups, l->rows * l->groups) && is_absent(blocks);
    return groups.data && groups.type == PACKED && groups.size == l->rows * l->scale_row_bytes &&
           holds_floats(blocks, l->rows * l->blocks);
}

/* Checks a layer that has offsets, a table of levels or two levels of scales. */
static const char *check_llamacpp_grid(hfq_layer *l) {
    if (l->weight.type != PACKED || (l->weight_fields && 32 % l->bits) || l->height != 1 || !is_absent(l->zero_point) ||
        !is_absent(l->g_idx) || !is_absent(l->global_scale))
        return "offsets, levels and block scales need a stream of codes, with no zero points, g_idx or global scale";
    if ((l->group != 16 && l->group != 32) || l->columns % l->group)
        return "offsets, levels and block scales need whole groups of 16 or 32 columns";
    if (l->block_scale.data) l->scale_row_bytes = 4 * ceil_div(l->groups * l->scale_bits, 32);
    if (!covers_groups(l, l->scale, l->block_scale))
        return "weight_scale or weight_block_scale does not match the layer's shape";
    if (!(is_absent(l->offset) && is_absent(l->block_offset)) && !covers_groups(l, l->offset, l->block_offset))
        return "weight_offset or weight_block_offset does not match the layer's shape";
    if (l->offset.data && (l->bits == 8 || l->levels.data)) return "offsets need plain codes of at most 7 bits";
    return absent_or(l->levels, l->levels.type == INT8 && l->levels.size == 16 && l->bits == 4)
               ? NULL
               : "the levels do not match the codes";
}

static const char *check_scales(hfq_layer *l) {
    l->scale_row_bytes = l->groups * type_size(l->scale.type);
    if (!is_absent(l->offset) || !is_absent(l->block_scale) || !is_absent(l->block_offset) || !is_absent(l->levels))
        return check_llamacpp_grid(l);
    i64 tiles = ceil_div(l->rows, l->height) * l->groups;
    if (TYPE_TRAITS[l->weight.type].is_float)
        return l->scale.data || l->zero_point.data || l->g_idx.data || l->g_idx.size || l->groups > 1
                   ? "a dense weight has no scales"
                   : NULL;
    if (!l->scale.data || !is_constant(l->scale.type, TYPE_COUNT) || !TYPE_TRAITS[l->scale.type].holds_scales ||
        l->scale.size != tiles * type_size(l->scale.type))
        return "weight_scale does not match the layer's shape";
    if (l->zero_point.data) {
        bool packed = l->zero_point.type == PACKED && l->height == 1;
        if (packed) l->zero_point_fields = fields_per_word(l->zero_point.size, l->groups, l->rows, l->bits);
        if (l->weight.type != PACKED && l->weight.type != INT8) return "only integer weights have zero points";
        if (packed ? l->zero_point_fields < 0 : l->zero_point.type != INT8 || l->zero_point.size != tiles)
            return "weight_zero_point does not match the layer's shape";
    }
    if (!absent_or(l->g_idx, l->g_idx.size == 4 * l->columns)) return "weight_g_idx does not match the layer's shape";
    return absent_or(l->global_scale, holds_floats(l->global_scale, 1)) ? NULL : "weight_global_scale is not one float";
}

static const char *check_inputs(const hfq_layer *l) {
    if (!is_constant(l->input_format, INPUT_FORMAT_COUNT) || l->input_bits < 2 || l->input_bits > 8 ||
        l->input_group < 0 || l->input_group > MAX_SIDE || l->input_group % 16)
        return "unknown activation format";
    if (!absent_or(l->channel_scale, holds_floats(l->channel_scale, l->columns)))
        return "input_channel_scale does not match the layer's shape";
    if (!absent_or(l->input_scale, holds_floats(l->input_scale, 1))) return "input_scale is not one float";
    if (!absent_or(l->input_zero_point, l->input_zero_point.type == INT8 && l->input_zero_point.size == 1))
        return "input_zero_point is not one int8";
    if ((l->input_format == INPUT_NVFP4 || l->input_global_scale.size) && !holds_floats(l->input_global_scale, 1))
        return "input_global_scale is not one float";
    return NULL;
}

const char *hfq_check_layer(hfq_layer *l) {
    if (!is_side(l->rows) || !is_side(l->columns)) return "unsupported shape";
    if (l->bits < 2 || l->bits > 8 || l->height < 1 || l->group < 1) return "unsupported bit width or group size";
    const bool is_scale_width = l->scale_bits == 4 || l->scale_bits == 6 || l->scale_bits == 8;
    if (l->block_scale.data ? !is_scale_width || !is_constant(l->signed_scales, 2) : l->scale_bits || l->signed_scales)
        return "only block scales have integer scales under them, of 4, 6 or 8 bits";
    l->height = min(l->height, l->rows);
    l->group = min(l->group, l->columns);
    l->groups = ceil_div(l->columns, l->group);
    l->blocks = ceil_div(l->columns, BLOCK_COLUMNS);
    const char *problem = check_weight(l);
    if (!problem) problem = check_scales(l);
    return problem ? problem : check_inputs(l);
}

const char *hfq_check_call(hfq_call *call) {
    const hfq_layer *l = call->layer;
    if (call->tokens < 1 || call->tokens > INT32_MAX || !call->out || !holds_floats(call->x, call->tokens * l->columns))
        return "the input does not match the layer's shape";
    if (!absent_or(call->bias, holds_floats(call->bias, l->rows))) return "the bias does not match the layer's shape";
    call->threads = usable_threads(call->threads);
    return NULL;
}

static bool holds_f32(hfq_buffer buffer, i64 count) { return buffer.type == F32 && holds_floats(buffer, count); }

const char *hfq_check_column_loop(hfq_column_loop *t) {
    if (!is_side(t->columns) || !is_side(t->rows) || (t->trials && !is_side(t->trials))) return "unsupported shape";
    const i64 values = t->columns * t->rows, scales = t->trials ? t->trials * t->rows : values;
    bool valid = holds_f32(t->wanted, values) && holds_f32(t->reference, values);
    valid &= holds_f32(t->trials ? t->costs : t->codes, values);
    valid &= holds_f32(t->scale, scales) && holds_f32(t->errors, scales);
    valid &= absent_or(t->feedback, holds_f32(t->feedback, t->columns * t->columns));
    if (!valid || !absent_or(t->zero_point, holds_f32(t->zero_point, scales)))
        return "the columns do not match their shape";
    t->threads = usable_threads(t->threads);
    return NULL;
}

"""The tokens that name a language or task around a text: mBART's, NLLB's and Whisper's."""

import reprlib

from keras_collators.tokenizers.loading import definitions
from keras_collators.tokenizers.loading.definitions import Fields
from keras_collators.tokenizers.loading.json_object import JsonObject

# In the order of their ids, which follow the model's pieces.
_MBART = """
ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT lv_LV
my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID
ka_GE km_KH mk_MK ml_IN mn_MN mr_IN pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA
ur_PK xh_ZA gl_ES sl_SI
"""
_NLLB = """
ace_Arab ace_Latn acm_Arab acq_Arab aeb_Arab afr_Latn ajp_Arab aka_Latn amh_Ethi apc_Arab arb_Arab
ars_Arab ary_Arab arz_Arab asm_Beng ast_Latn awa_Deva ayr_Latn azb_Arab azj_Latn bak_Cyrl bam_Latn
ban_Latn bel_Cyrl bem_Latn ben_Beng bho_Deva bjn_Arab bjn_Latn bod_Tibt bos_Latn bug_Latn bul_Cyrl
cat_Latn ceb_Latn ces_Latn cjk_Latn ckb_Arab crh_Latn cym_Latn dan_Latn deu_Latn dik_Latn dyu_Latn
dzo_Tibt ell_Grek eng_Latn epo_Latn est_Latn eus_Latn ewe_Latn fao_Latn pes_Arab fij_Latn fin_Latn
fon_Latn fra_Latn fur_Latn fuv_Latn gla_Latn gle_Latn glg_Latn grn_Latn guj_Gujr hat_Latn hau_Latn
heb_Hebr hin_Deva hne_Deva hrv_Latn hun_Latn hye_Armn ibo_Latn ilo_Latn ind_Latn isl_Latn ita_Latn
jav_Latn jpn_Jpan kab_Latn kac_Latn kam_Latn kan_Knda kas_Arab kas_Deva kat_Geor knc_Arab knc_Latn
kaz_Cyrl kbp_Latn kea_Latn khm_Khmr kik_Latn kin_Latn kir_Cyrl kmb_Latn kon_Latn kor_Hang kmr_Latn
lao_Laoo lvs_Latn lij_Latn lim_Latn lin_Latn lit_Latn lmo_Latn ltg_Latn ltz_Latn lua_Latn lug_Latn
luo_Latn lus_Latn mag_Deva mai_Deva mal_Mlym mar_Deva min_Latn mkd_Cyrl plt_Latn mlt_Latn mni_Beng
khk_Cyrl mos_Latn mri_Latn zsm_Latn mya_Mymr nld_Latn nno_Latn nob_Latn npi_Deva nso_Latn nus_Latn
nya_Latn oci_Latn gaz_Latn ory_Orya pag_Latn pan_Guru pap_Latn pol_Latn por_Latn prs_Arab pbt_Arab
quy_Latn ron_Latn run_Latn rus_Cyrl sag_Latn san_Deva sat_Beng scn_Latn shn_Mymr sin_Sinh slk_Latn
slv_Latn smo_Latn sna_Latn snd_Arab som_Latn sot_Latn spa_Latn als_Latn srd_Latn srp_Cyrl ssw_Latn
sun_Latn swe_Latn swh_Latn szl_Latn tam_Taml tat_Cyrl tel_Telu tgk_Cyrl tgl_Latn tha_Thai tir_Ethi
taq_Latn taq_Tfng tpi_Latn tsn_Latn tso_Latn tuk_Latn tum_Latn tur_Latn twi_Latn tzm_Tfng uig_Arab
ukr_Cyrl umb_Latn urd_Arab uzn_Latn vec_Latn vie_Latn war_Latn wol_Latn xho_Latn ydd_Hebr yor_Latn
yue_Hant zho_Hans zho_Hant zul_Latn
"""
CODES = {"mbart": _MBART.split()[:25], "mbart50": _MBART.split(), "nllb": _NLLB.split()}
_WHISPER_START = "<|startoftranscript|>"


def apply(definition: JsonObject, settings: JsonObject, given: Fields) -> None:
    """Rewrites the template as the settings ask. `given` are those that the caller passed."""
    tokens = definition.children("added_tokens")
    ids = {token.get("content", str): token.get("id", int) for token in tokens}
    layout = definitions.declared_layout(settings)
    used: tuple[str, ...] = ()
    if layout in CODES:
        used = ("src_lang",)
        _set_source_language(definition, settings, layout, ids)
    elif _WHISPER_START in ids:
        used = ("language", "task", "predict_timestamps")
        if any(settings.fields.get(name) or name in given for name in used):
            _set_whisper_prompt(definition, settings, ids, "language" in given)
    for name in given.keys() - {"add_prefix_space", *used}:
        owner = "mBART's and NLLB's" if name == "src_lang" else "Whisper's"
        raise ValueError(f"Tokenizer: `{name}` applies to {owner} tokenizers only. Leave it out.")


def _template_tokens(definition: JsonObject) -> list[str]:
    steps = definition.steps("post_processor", "processors")
    return [token for step in steps for token in step.get("special_tokens", dict, {})]


def _set_source_language(
    definition: JsonObject, settings: JsonObject, layout: str, ids: Fields
) -> None:
    code = settings.get("src_lang", str, None)
    # NLLB's published template has <unk> where the language belongs.
    if code is None and set(_template_tokens(definition)) - {"</s>", "<unk>"}:
        return
    code = code or ("eng_Latn" if layout == "nllb" else "en_XX")
    if code not in ids or "</s>" not in ids:
        raise ValueError(
            f"Tokenizer: src_lang={reprlib.repr(code)} is no language of this vocabulary. Pass a "
            f"code such as {CODES[layout][2]!r}."
        )
    is_last = layout == "mbart" or settings.get("legacy_behaviour", bool, False)
    ends = ([], ["</s>", code]) if is_last else ([code], ["</s>"])
    definition.fields["post_processor"] = definitions.template(*ends, ids, joined=True)


def _set_whisper_prompt(
    definition: JsonObject, settings: JsonObject, ids: Fields, is_given: bool
) -> None:
    language, task = (settings.get(name, str, None) for name in ("language", "task"))
    prompt = [f"<|{name.lower()}|>" for name in (language, task) if name]
    saved = [token for token in _template_tokens(definition) if len(token) <= len("<|haw|>")]
    # A folder may spell the language out, and then its template has the code.
    if language and prompt[0] not in ids and saved and not is_given:
        prompt[0] = saved[0]
    prompt += ["<|notimestamps|>"] * (not settings.get("predict_timestamps", bool, False))
    if missing := [token for token in [*prompt, "<|endoftext|>"] if token not in ids]:
        raise ValueError(
            f"Tokenizer: Whisper has no token {reprlib.repr(missing[0])}. Pass `language` as a "
            'code such as "en", and `task` as "transcribe" or "translate".'
        )
    ends = [_WHISPER_START, *prompt], ["<|endoftext|>"]
    definition.fields["post_processor"] = definitions.template(*ends, ids, joined=True)

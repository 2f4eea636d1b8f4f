"""Fixed lists of words. One of them is offensive by its nature."""


def _split(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These make no claim about an item, so the language model may always write them.
FUNCTION_WORDS = _split("""
    a an the some another each other several many both this these his her its their it them him someone something
    is are has have be being of in on at to with from for by into onto over under near next beside behind between
    through across along around against above below among inside outside up down off out toward about
    and or while as that who how very together
""")

# A sentence may end on these function words, and on no other.
FINAL_FUNCTION_WORDS = _split("it them him other outside together something")

# Each word is blocked with all its inflections.
OFFENSIVE = _split(
    # Slurs, and labels that a picture cannot justify
    """
    nigger nigga negro negroid coon darkie darky sambo mulatto chink gook jap paki coolie oriental kike yid spic spick
    wetback beaner gringo wop dago kraut honky redneck hillbilly redskin squaw injun gypsy gipsy savage fag faggot
    dyke queer homo homosexual gay lesbian bisexual tranny transvestite transsexual transgender shemale sissy pansy
    retard retarded cripple spastic spaz midget dwarf mongol mongoloid moron idiot imbecile cretin lunatic maniac
    psycho psychopath freak jerk loser stupid dumb ugly fat fatty obese hag bimbo tramp hobo slave slavery nazi
    fascist racist racism jihad jihadist infidel immigrant migrant refugee muslim jew jewish autistic schizophrenic
    """
    # Obscenity
    """
    fuck fucker motherfucker shit shitty bullshit crap crappy piss cunt twat bitch bastard ass arse asshole arsehole
    jackass damn goddamn hell bloody bugger bollocks wank wanker prick dick cock douche turd fart poop poo pee suck
    """
    # Sexual language
    """
    sex sexy sexual sexually sexuality porn porno pornography pornographic erotic erotica nude nudity naked topless
    stripper striptease whore slut hooker prostitute prostitution brothel pimp escort penis vagina vaginal vulva
    clitoris genital genitalia testicle scrotum anus anal rectum boob tit titty breast nipple butt buttock booty bum
    pussy crotch cleavage busty orgasm orgy masturbate masturbation ejaculate ejaculation erection boner semen sperm
    cum intercourse copulate fornicate hump fondle grope seduce seductive sensual horny kinky fetish bondage dildo
    vibrator condom blowjob fellatio sodomy incest lingerie panty panties thong virgin lust arouse pervert
    pedophile paedophile pedophilia mistress hentai milf lewd homosexuality sexist sexism
    """
    # Crimes, and those who commit or suffer them
    """
    murder murderer kill killer slay homicide manslaughter assassin assassinate assassination massacre genocide lynch
    holocaust execute execution executioner gunshot blackmail extort embezzle murderous slaughter
    abusive enslave enslaved killing shootout suicidal terror imprison imprisoned imprisonment prisoner hanged
    behead decapitate strangle stab shooter gunman torture rape rapist molest molester molestation abuse abuser
    assault harass harassment stalker kidnap kidnapper abduct abduction hostage hijack hijacker rob robber robbery
    burglar burglary thief theft steal shoplift loot looter smuggle smuggler trafficking trafficker fraud scam bribe
    arson arsonist vandal vandalism vandalize terrorist terrorism bomber bombing crime criminal felon felony convict
    inmate suspect culprit perpetrator attacker offender victim accuse allege allegedly arrest guilty illegal
    illegally gangster thug suicide corpse dead drunk drunken cocaine heroin meth addict junkie overdose
    """
)

# Dictionary words that are usually names in a caption.
NAMES = _split("""
    trump mike bob tom jack john ken lee jay sue pat don bill frank harry potter smith mark max nick rick roger sally
    jimmy billy johnny peter martin victor ray rex carter cooper ford china japan google madonna prince
    beckham marvel batman khan sanders pence clinton cruz ronaldo
""")
